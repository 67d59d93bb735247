// A pod takes the place of the guest's one command: a process that starts its containers in order, and ends with them.
#include "init.h"
#include <limits.h>
#include <sys/mman.h>
#include <time.h>

#define MOST_CONTAINERS 16
#define DEADLINE_EXCEEDED 124

// In memory that the init, the pod and its keepers share.
static volatile struct {
  bool ready, may_proceed;
  int retries;
  ContainerState states[MOST_CONTAINERS];
} *shared;

static Container containers[MOST_CONTAINERS];
static pid_t keepers[MOST_CONTAINERS];
static int container_count, result;
static long grace_ms, deadline = LONG_MAX;
static List forwards;
static sigset_t awaited;

bool told_to_stop;

long now_ms(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

// A child's end cuts it short, as does a stop. SIGCHLD also stands for any news in the shared memory.
void nap_until(long due) {
  long ms = due - now_ms() < 60000 ? due - now_ms() : 60000;
  struct timespec patience = {ms > 0 ? ms / 1000 : 0, ms > 0 ? ms % 1000 * 1000000 : 0};
  if (sigtimedwait(&awaited, NULL, &patience) == SIGTERM) told_to_stop = true;
}

static void read_probe(Probe *probe, Message *message) {
  probe->present = true;
  probe->delay_ms = atol(field(message));
  probe->period_ms = atol(field(message));
  probe->timeout_ms = atol(field(message));
  probe->threshold = atoi(field(message));
  probe->port = atoi(field(message));
  probe->request = field(message);
  for (int count = atoi(field(message)); count > 0; count--) append(&probe->args, field(message));
}

static bool read_container_field(Container *container, const char *tag, Message *message) {
  if (is(tag, "mount")) for (int part = 0; part < 3; part++) append(&container->mounts, field(message));
  else if (is(tag, "probe")) read_probe(&container->probes[atoi(field(message))], message);
  else if (is(tag, "read-only")) container->read_only = true;
  else return read_program_field(&container->program, tag, message);
  return true;
}

static bool add_container(Message *message) {
  if (container_count == MOST_CONTAINERS) return fail("too many containers");
  Container *container = &containers[container_count];
  container->state = &shared->states[container_count++];
  container->name = field(message);
  container->image = field(message);
  container->folder = field(message);
  container->role = field(message);
  container->restart = field(message);
  return true;
}

static bool set_up_pod(const char *tag, Message *message) {
  errno = 0;
  if (is(tag, "container")) return add_container(message);
  if (container_count > 0) return read_container_field(&containers[container_count - 1], tag, message) || fail("unknown step %s", tag);
  const char *first = field(message), *second = field(message);
  if (is(tag, "peer")) return link_to_peer(first, second);
  if (is(tag, "forward")) return append(&forwards, first), append(&forwards, second), true;
  if (is(tag, "folder")) return make_shared_folder(first, atoi(second));
  if (is(tag, "disk")) return mount_filesystem(first, second, field(message));
  if (!is(tag, "data")) return fail("unknown step %s", tag);
  mode_t mode = atoi(field(message));
  return write_hex(first, second, mode, atoi(field(message)));
}

// Takes the rest of the "run" message.
bool read_pod(Message *message) {
  shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (!take_pod_address(field(message))) return false;
  grace_ms = atol(field(message));
  long most_ms = atol(field(message));
  if (most_ms > 0) deadline = now_ms() + most_ms;
  shared->retries = atoi(field(message));
  shared->may_proceed = !is(field(message), "waits");
  for (char *tag; *(tag = field(message));)
    if (!set_up_pod(tag, message)) return false;
  return true;
}

static bool has_role(int index, const char *role) { return is(containers[index].role, role); }

static bool runs_any(const char *role) {
  for (int index = 0; index < container_count; index++)
    if (keepers[index] && has_role(index, role)) return true;
  return false;
}

// Waits for the next piece of news. False once the pod has failed, or is to stop.
static bool follow(void) {
  int status;
  nap_until(result ? LONG_MAX : deadline);
  for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
    for (int index = 0; index < container_count; index++) {
      if (keepers[index] != pid) continue;
      keepers[index] = 0;
      if (!result && !has_role(index, "sidecar")) result = exit_code(status);
    }
  }
  if (!result && now_ms() >= deadline) dprintf(2, "weft: its activeDeadlineSeconds are over\n"), result = DEADLINE_EXCEEDED;
  return !result && !told_to_stop;
}

static void stop_all(const char *role) {
  for (int index = 0; index < container_count; index++)
    if (keepers[index] && has_role(index, role)) kill(keepers[index], SIGTERM);
  while (runs_any(role)) follow();
}

static void run_containers(void) {
  for (int index = 0; index < container_count; index++) {
    if ((keepers[index] = fork()) == 0) _exit(keep_container(&containers[index], grace_ms, &shared->retries));
    if (keepers[index] < 0) keepers[index] = 0, result = 126;
    while (keepers[index] && (has_role(index, "init") || (has_role(index, "sidecar") && !shared->states[index].started)))
      if (!follow()) return;
    if (result) return;
  }
  while (runs_any("main") && follow()) {
    bool ready = true;
    for (int index = 0; index < container_count; index++) ready &= !keepers[index] || shared->states[index].ready;
    // Not before, or whoever waits for a Service's port to open would go on too early.
    for (int at = 0; ready && at < forwards.count; at += 2) forward_port(atoi(forwards.items[at]), atoi(forwards.items[at + 1]));
    if (ready) forwards.count = 0;
    if ((shared->ready = ready)) kill(1, SIGCHLD);
  }
}

static int run_pod(void) {
  setsid();
  close(channel);
  run_containers();
  deadline = LONG_MAX;
  stop_all("init");
  stop_all("main");
  stop_all("sidecar");
  // A task lasts as long as its last pod's guest.
  while (!result && !told_to_stop && !shared->may_proceed) follow();
  return result;
}

pid_t start_pod(void) {
  sigemptyset(&awaited);
  sigaddset(&awaited, SIGCHLD);
  sigaddset(&awaited, SIGTERM);
  sigprocmask(SIG_BLOCK, &awaited, NULL);
  pid_t pid = fork();
  if (pid == 0) _exit(run_pod());
  return pid;
}

// The host says so once the other pods of the release are ready, or done.
void let_pod_proceed(pid_t pod) {
  if (shared && pod > 0) shared->may_proceed = true, kill(pod, SIGCHLD);
}

bool pod_holds_back(void) { return shared && !(shared->ready && shared->may_proceed); }

// What a session starts from: the first container that runs, and a main one if there is any.
bool find_running_container(Program *program) {
  for (int pass = 0; pass < 2; pass++) {
    for (int index = 0; index < container_count; index++) {
      pid_t pid = shared->states[index].pid;
      if (!pid || (pass == 0 && !has_role(index, "main"))) continue;
      *program = containers[index].program;
      program->enter = pid;
      program->not_root = false;
      return true;
    }
  }
  return false;
}
