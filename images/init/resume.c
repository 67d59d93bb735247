// Makes a guest that was restored from a snapshot differ from the others that were.
#include "init.h"
#include <time.h>

#define ADD_ENTROPY 0x40085203
#define RESEED 0x5207

// Without the reseed, the kernel would go on with the snapshot's key for up to a minute.
static bool reseed(const char *seed) {
  struct {
    int bits, length;
    char bytes[128];
  } entropy = {0};
  entropy.length = strlen(strncpy(entropy.bytes, seed, sizeof entropy.bytes - 1));
  entropy.bits = 4 * entropy.length;
  int random = open("/dev/urandom", O_WRONLY | O_CLOEXEC);
  bool done = ioctl(random, ADD_ENTROPY, &entropy) == 0 && ioctl(random, RESEED, 0) == 0;
  close(random);
  return done || fail("cannot reseed the kernel");
}

static bool set_clock(long long milliseconds) {
  struct timespec now = {milliseconds / 1000, milliseconds % 1000 * 1000000};
  return clock_settime(CLOCK_REALTIME, &now) == 0 || fail("cannot set the clock");
}

// The command keeps its environment, but a session's program gets the new name.
static bool rename_host(const char *name) {
  char before[128] = "HOSTNAME=", *after;
  gethostname(before + 9, sizeof before - 10);
  if (asprintf(&after, "HOSTNAME=%s", name) < 0 || sethostname(name, strlen(name))) return fail("cannot set the host name");
  for (int index = 0; index < command.env.count; index++)
    if (is(command.env.items[index], before)) command.env.items[index] = after;
  return true;
}

static bool take_step(const char *tag, Message *message) {
  const char *first = field(message);
  errno = 0;
  if (is(tag, "entropy")) return reseed(first);
  if (is(tag, "clock")) return set_clock(atoll(first));
  if (is(tag, "hostname")) return rename_host(first);
  const char *second = field(message);
  if (is(tag, "file")) return rewrite_file(first, second);
  if (!is(tag, "network")) return fail("unknown step %s", tag);
  const char *gateway = field(message), *mac = field(message);
  return move_network(first, atoi(second), gateway, mac, atoi(field(message)));
}

bool resume(Message *message) {
  for (char *tag; *(tag = field(message));)
    if (!take_step(tag, message)) return false;
  return true;
}
