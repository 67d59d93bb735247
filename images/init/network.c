#include "init.h"
#include <arpa/inet.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <net/route.h>
#include <sys/time.h>

// A pod has a second address, at which the others of its release reach it.
static in_addr_t own_address, pod_address;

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

static bool listed(const char *table, in_addr_t wanted, int port) {
  char line[256], address[40], own[40];
  unsigned found_port, state;
  bool found = false;
  FILE *sockets = fopen(table, "re");
  sprintf(own, "0000000000000000FFFF0000%08X", wanted);
  while (sockets && !found && fgets(line, sizeof line, sockets)) {
    if (sscanf(line, "%*d: %32[0-9A-F]:%x %*s %x", address, &found_port, &state) != 3) continue;
    found = state == 0x0A && found_port == (unsigned)port && (!address[strspn(address, "0")] || is(address, own) || is(address, own + 24));
  }
  if (sockets) fclose(sockets);
  return found;
}

static bool listens_at(in_addr_t address, int port) { return listed("/proc/net/tcp", address, port) || listed("/proc/net/tcp6", address, port); }

// On all addresses, or on the guest's own. A port on its loopback cannot be published.
bool listens(int port) { return listens_at(own_address, port); }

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
  struct sockaddr pod = socket_address(pod_address, port);
  if (connection < 0 && pod_address) connection = dial(&pod, sizeof pod);
  return connection < 0 ? dial(&own, sizeof own) : connection;
}

static bool give_pod_address(const char *name) {
  int control = socket(AF_INET, SOCK_DGRAM, 0);
  struct ifreq link = {0}, own, mask;
  strncpy(link.ifr_name, name, IFNAMSIZ - 1);
  own = mask = link;
  link.ifr_flags = IFF_UP;
  own.ifr_addr = socket_address(pod_address, 0);
  mask.ifr_addr = socket_address(~0u, 0);
  bool up = !(ioctl(control, SIOCSIFADDR, &own) || ioctl(control, SIOCSIFNETMASK, &mask) || ioctl(control, SIOCSIFFLAGS, &link));
  if (!up) return fail("cannot start %s", name);
  close(control);
  return true;
}

bool take_pod_address(const char *address) {
  pod_address = inet_addr(address);
  return give_pod_address("lo:pod");
}

// Each link leads to one other pod.
bool link_to_peer(const char *link, const char *peer) {
  struct rtentry route = {.rt_flags = RTF_UP | RTF_HOST, .rt_dev = (char *)link};
  route.rt_dst = socket_address(inet_addr(peer), 0);
  route.rt_genmask = socket_address(~0u, 0);
  if (!give_pod_address(link)) return false;
  int control = socket(AF_INET, SOCK_DGRAM, 0);
  if (ioctl(control, SIOCADDRT, &route)) return fail("cannot add a route to %s", peer);
  close(control);
  return true;
}

static void relay(int from, int to) {
  static char bytes[65536];
  ssize_t count, sent = 0;
  while (sent >= 0 && (count = read(from, bytes, sizeof bytes)) > 0)
    for (ssize_t at = 0; at < count && (sent = write(to, bytes + at, count - at)) > 0;) at += sent;
  shutdown(to, count < 0 || sent < 0 ? SHUT_RDWR : SHUT_WR);
  _exit(0);
}

// It listens before it returns, and goes on in a process of its own. Without `callee` it finds the target's address itself.
static bool forward(struct sockaddr address, int target, const struct sockaddr *callee) {
  int server = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  bool is_open = !(bind(server, &address, sizeof address) || listen(server, 1024));
  if (!is_open) perror("weft: cannot forward a port");
  else if (fork() == 0) {
    sigset_t none;
    struct timeval forever = {0};
    // The pipes of sessions among them.
    for (int fd = 3; fd < 1024; fd++) if (fd != server) close(fd);
    signal(SIGCHLD, SIG_IGN);
    signal(SIGPIPE, SIG_IGN);
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    for (int caller;; close(caller)) {
      if ((caller = accept(server, NULL, NULL)) < 0 || fork() != 0) continue;
      int called = callee ? dial(callee, sizeof *callee) : connect_to(target);
      if (called < 0) _exit(0);
      setsockopt(called, SOL_SOCKET, SO_SNDTIMEO, &forever, sizeof forever);
      if (fork() == 0) relay(caller, called);
      relay(called, caller);
    }
  }
  close(server);
  return is_open;
}

// For a Service whose port is not its targetPort.
void forward_port(int port, int target) { forward(socket_address(pod_address, port), target, NULL); }

// The host calls the guest's own address, and a container may listen on its pod's alone.
bool expose_pod_port(int port) {
  struct sockaddr pod = socket_address(pod_address, port);
  return pod_address && listens_at(pod_address, port) && (listens(port) || forward(socket_address(own_address, port), port, &pod));
}
