// One container of a pod: its root, its probes and its restarts. Each has a keeper, a process that does nothing else.
#include "init.h"
#include <limits.h>
#include <sched.h>

#define LONGEST_PAUSE_MS 30000
// A probe that waits for a start is tried this often at first, whatever its period.
#define EAGER_MS 200
#define EAGER_FOR_MS 10000

static const Container *own;

static void wipe(const char *folder) {
  char *args[] = {"rm", "-rf", (char *)folder, NULL};
  Program remove = {.args = {args, 3}, .user = "", .workdir = "/", .builtin = true};
  if (access(folder, F_OK) == 0) waitpid(spawn_on_console(&remove, NULL), NULL, 0);
}

static bool bind_at(int source, const char *target) {
  char path[64];
  struct stat kind;
  sprintf(path, "/proc/self/fd/%d", source);
  if (fstat(source, &kind)) return false;
  if (S_ISDIR(kind.st_mode)) make_folders(target);
  else make_mount_point(target, NULL);
  return mount(path, target, NULL, MS_BIND | MS_REC, NULL) == 0;
}

static bool protect(const char *path) { return mount(NULL, path, NULL, MS_REMOUNT | MS_BIND | MS_RDONLY, NULL) == 0; }

// In the new process, whose folder is the container's. Returns what could not be set up, or NULL.
static const char *enter_root(void) {
  char options[PATH_MAX];
  struct stat top;
  char **mounts = own->mounts.items;
  int count = own->mounts.count, *sources = malloc(count * sizeof(int));
  snprintf(options, sizeof options, "lowerdir=%s,upperdir=upper,workdir=work", own->image);
  if (unshare(CLONE_NEWNS) || chdir(own->folder) || stat(own->image, &top) || mkdir("upper", top.st_mode) ||
      chown("upper", top.st_uid, top.st_gid) || mkdir("work", 0700) || mkdir("root", 0755) || mount("overlay", "root", "overlay", 0, options))
    return "the root";
  // Sources are found outside the container and targets inside it, where its links lead nowhere else.
  for (int at = 0; at < count; at += 3) {
    if (access(mounts[at], F_OK) && make_folders(mounts[at])) chmod(mounts[at], 0777);
    sources[at] = open(mounts[at], O_PATH | O_CLOEXEC);
  }
  if (chroot("root") || chdir("/") || !make_folders("/proc") || mount("proc", "/proc", "proc", 0, NULL)) return "/proc";
  for (int at = 0; at < count; at += 3)
    if (!bind_at(sources[at], mounts[at + 1])) return mounts[at + 1];
  make_folders(own->program.workdir);
  if (access("/run/weft/driver", F_OK) == 0 && !run_driver_script("container")) return "the driver";
  for (int at = 0; at < count; at += 3)
    if (is(mounts[at + 2], "ro") && !protect(mounts[at + 1])) return mounts[at + 1];
  return own->read_only && !protect("/") ? "the root" : NULL;
}

// Its exit code, or -1 if it is still there at `deadline`. A stop that comes meanwhile cuts a probe short.
static int await_exit(pid_t pid, long deadline, bool is_probing) {
  int status;
  bool was_told = told_to_stop;
  while (waitpid(pid, &status, WNOHANG) != pid) {
    if (now_ms() >= deadline || (is_probing && told_to_stop != was_told)) return -1;
    nap_until(deadline);
  }
  return exit_code(status);
}

static bool command_passes(const Probe *probe, long deadline) {
  Program program = own->program;
  int quiet = open("/dev/null", O_RDWR | O_CLOEXEC), stdio[] = {quiet, quiet, quiet};
  program.args = probe->args;
  program.enter = own->state->pid;
  pid_t pid = spawn(&program, stdio, false, NULL);
  close(quiet);
  int code = pid > 0 ? await_exit(pid, deadline, true) : 1;
  if (code < 0) kill(-pid, SIGKILL), waitpid(pid, NULL, 0);
  return code == 0;
}

static bool has_answer(struct pollfd *answer, long deadline) {
  for (bool was_told = told_to_stop; now_ms() < deadline && told_to_stop == was_told; nap_until(0))
    if (poll(answer, 1, EAGER_MS) > 0) return true;
  return false;
}

static bool passes(const Probe *probe) {
  char head[13] = {0};
  long deadline = now_ms() + probe->timeout_ms;
  if (probe->args.count > 0) return command_passes(probe, deadline);
  struct pollfd answer = {connect_to(probe->port), POLLIN, 0};
  bool fine = answer.fd >= 0;
  if (fine && *probe->request) {
    ssize_t count = write(answer.fd, probe->request, strlen(probe->request));
    for (int got = 0; count > 0 && got < 12 && has_answer(&answer, deadline); got += count)
      count = read(answer.fd, head + got, 12 - got);
    fine = atoi(head + 9) >= 200 && atoi(head + 9) < 400;
  }
  close(answer.fd);
  return fine;
}

static bool has_exited(void) {
  siginfo_t found = {0};
  return waitid(P_PID, own->state->pid, &found, WEXITED | WNOHANG | WNOWAIT) || found.si_pid;
}

static bool goes_on(void) { return !told_to_stop && !has_exited(); }

static long next_try(const Probe *probe, long first) {
  return now_ms() + (now_ms() - first > EAGER_FOR_MS ? probe->period_ms : EAGER_MS);
}

static bool starts_up(const Probe *probe, long began) {
  long first = began + probe->delay_ms, last = first + probe->period_ms * probe->threshold;
  for (long due = first; goes_on(); nap_until(due)) {
    if (now_ms() < due) continue;
    if (passes(probe)) return true;
    if (now_ms() >= last) break;
    due = next_try(probe, first);
  }
  return false;
}

static void announce(volatile bool *fact) {
  *fact = true;
  kill(getppid(), SIGCHLD);
}

// Returns when the container has exited or is to be stopped, with the name of the probe that has failed, if one has.
static const char *watch(long began) {
  const Probe *probes = own->probes, *ready = &probes[READINESS], *live = &probes[LIVENESS];
  if (probes[POST_START].present && !passes(&probes[POST_START])) return "postStart";
  if (probes[STARTUP].present && !starts_up(&probes[STARTUP], began)) return "startupProbe";
  announce(&own->state->started);
  if (!ready->present) announce(&own->state->ready);
  long ready_due = ready->present ? began + ready->delay_ms : LONG_MAX, live_due = live->present ? began + live->delay_ms : LONG_MAX;
  // One that has only just begun has had no time to listen.
  if (live->present && !live->delay_ms) live_due += live->period_ms;
  for (int successes = 0, failures = 0; goes_on(); nap_until(ready_due < live_due ? ready_due : live_due)) {
    if (now_ms() >= ready_due) {
      successes = passes(ready) ? successes + 1 : 0;
      ready_due = successes >= ready->threshold ? LONG_MAX : successes ? now_ms() + ready->period_ms : next_try(ready, began + ready->delay_ms);
      if (ready_due == LONG_MAX) announce(&own->state->ready);
    }
    if (now_ms() >= live_due) {
      failures = passes(live) ? 0 : failures + 1;
      if (failures >= live->threshold) return "livenessProbe";
      live_due = now_ms() + live->period_ms;
    }
    if (!goes_on()) break;
  }
  return NULL;
}

static int run_once(long grace_ms) {
  Program program = own->program;
  bool started = false;
  program.prepare = enter_root;
  wipe(own->folder);
  make_folders(own->folder);
  pid_t pid = spawn_on_console(&program, &started);
  if (pid < 0) return 126;
  if (!started) return await_exit(pid, LONG_MAX, false);
  own->state->pid = pid;
  const char *failed = watch(now_ms());
  long deadline = now_ms() + grace_ms;
  if (failed && goes_on()) dprintf(2, "weft: container %s: its %s has failed\n", own->name, failed);
  else failed = NULL;
  if (own->probes[PRE_STOP].present && !has_exited()) passes(&own->probes[PRE_STOP]);
  own->state->pid = 0;
  own->state->ready = false;
  kill(pid, SIGTERM);
  int code = await_exit(pid, deadline, false);
  if (code < 0) kill(pid, SIGKILL), code = await_exit(pid, LONG_MAX, false);
  return failed && code == 0 ? 1 : code;
}

int keep_container(const Container *container, long grace_ms, volatile int *retries) {
  own = container;
  // A Job has few tries, so they are spread as in Kubernetes, but for a quick first one.
  bool is_counted = *retries < INT_MAX / 2 && !is(own->restart, "always");
  long least_ms = is_counted ? 10000 : 0, most_ms = is_counted ? 12 * LONGEST_PAUSE_MS : LONGEST_PAUSE_MS;
  for (long pause_ms = 1000;; pause_ms = 2 * pause_ms < least_ms ? least_ms : 2 * pause_ms < most_ms ? 2 * pause_ms : most_ms) {
    long began = now_ms();
    int code = run_once(grace_ms);
    if (told_to_stop || is(own->restart, "never")) return code;
    if (!is(own->restart, "always") && (code == 0 || --*retries < 0)) return code;
    if (now_ms() - began > 2 * most_ms) pause_ms = 1000;
    dprintf(2, "weft: container %s exited with code %d; restarting after %ld s\n", own->name, code, pause_ms / 1000);
    for (long due = now_ms() + pause_ms; now_ms() < due; nap_until(due))
      if (told_to_stop) return code;
  }
}
