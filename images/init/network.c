#include "init.h"
#include <arpa/inet.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <net/route.h>
#include <sys/time.h>

static in_addr_t own_address;

static struct sockaddr socket_address(in_addr_t address, int port) {
  struct sockaddr_in inet = {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {address}};
  struct sockaddr any;
  memcpy(&any, &inet, sizeof inet);
  return any;
}

bool start_network(const char *address, int prefix_length, const char *gateway) {
  int control = socket(AF_INET, SOCK_DGRAM, 0);
  struct ifreq loopback = {0}, link = {0}, own, mask;
  struct rtentry route = {.rt_flags = RTF_UP | RTF_GATEWAY};
  strcpy(loopback.ifr_name, "lo");
  strcpy(link.ifr_name, "eth0");
  own = mask = link;
  loopback.ifr_flags = link.ifr_flags = IFF_UP | IFF_MULTICAST;
  own.ifr_addr = socket_address(own_address = inet_addr(address), 0);
  mask.ifr_addr = socket_address(htonl(~0u << (32 - prefix_length)), 0);
  route.rt_dst = route.rt_genmask = socket_address(INADDR_ANY, 0);
  route.rt_gateway = socket_address(inet_addr(gateway), 0);
  bool up = !(ioctl(control, SIOCSIFFLAGS, &loopback) || ioctl(control, SIOCSIFFLAGS, &link) || ioctl(control, SIOCSIFADDR, &own) ||
              ioctl(control, SIOCSIFNETMASK, &mask) || ioctl(control, SIOCADDRT, &route));
  if (!up) return fail("cannot start the network");
  close(control);
  // As under Docker, any user may listen on a low port, and ping.
  write_file("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0", 0);
  write_file("/proc/sys/net/ipv4/ping_group_range", "0 2147483647", 0);
  return true;
}

// For a resumed guest, whose command must still be reached on `port`. Setting the MAC also empties the ARP table.
bool move_network(const char *address, int prefix_length, const char *gateway, const char *mac, int port) {
  int control = socket(AF_INET, SOCK_DGRAM, 0);
  struct ifreq link = {0};
  strcpy(link.ifr_name, "eth0");
  link.ifr_hwaddr.sa_family = ARPHRD_ETHER;
  for (int index = 0; index < 6; index++) link.ifr_hwaddr.sa_data[index] = strtoul(mac + 3 * index, NULL, 16);
  if (ioctl(control, SIOCSIFHWADDR, &link)) return fail("cannot set the MAC");
  close(control);
  if (inet_addr(address) == own_address) return true;
  if (!start_network(address, prefix_length, gateway)) return false;
  return listens(port) || (errno = 0, fail("the command listens on port %d only at the address that it had before", port));
}

static bool listed(const char *table, int port) {
  char line[256], address[40], own[40];
  unsigned found_port, state;
  bool found = false;
  FILE *sockets = fopen(table, "re");
  sprintf(own, "0000000000000000FFFF0000%08X", own_address);
  while (sockets && !found && fgets(line, sizeof line, sockets)) {
    if (sscanf(line, "%*d: %32[0-9A-F]:%x %*s %x", address, &found_port, &state) != 3) continue;
    found = state == 0x0A && found_port == (unsigned)port && (!address[strspn(address, "0")] || is(address, own) || is(address, own + 24));
  }
  if (sockets) fclose(sockets);
  return found;
}

// On all addresses, or on the guest's own. A port on its loopback cannot be published.
bool listens(int port) { return listed("/proc/net/tcp", port) || listed("/proc/net/tcp6", port); }

static int dial(const void *address, socklen_t length) {
  struct timeval patience = {.tv_sec = 1};
  int connection = socket(((const struct sockaddr *)address)->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  setsockopt(connection, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
  if (connect(connection, address, length) == 0) return connection;
  close(connection);
  return -1;
}

int connect_to(int port) {
  struct sockaddr loopback = socket_address(htonl(INADDR_LOOPBACK), port), own = socket_address(own_address, port);
  struct sockaddr_in6 loopback6 = {.sin6_family = AF_INET6, .sin6_port = htons(port)};
  loopback6.sin6_addr.s6_addr[15] = 1;
  int connection = dial(&loopback, sizeof loopback);
  if (connection < 0) connection = dial(&loopback6, sizeof loopback6);
  return connection < 0 ? dial(&own, sizeof own) : connection;
}
