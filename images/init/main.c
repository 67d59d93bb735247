// Boots, runs the one command, and holds its exit code until the host has taken it.
#include "init.h"
#include <sys/reboot.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <termios.h>

Program command = {.user = "", .workdir = "/"};

static const char *state = "waiting";
static char detail[400], config_revision[32];
static pid_t command_pid;
static int command_code = -1, ports[64], port_count;
bool stopping;
static char *driver_script;

static void say(const char *next) { send_text(state = next, 0, "%s", detail); }

bool fail(const char *format, ...) {
  char what[300];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(what, sizeof what, format, arguments);
  va_end(arguments);
  snprintf(detail, sizeof detail, errno ? "%s: %s" : "%s", what, strerror(errno));
  state = "failed";
  return false;
}

static char *take_file(const char *path) {
  static char text[8192];
  int file = open(path, O_RDONLY);
  ssize_t length = read(file, text, sizeof text);
  close(file);
  return strndup(text, length < 0 ? 0 : length);
}

static void load_modules(void) {
  bool has_pci = access("/sys/bus/pci/devices/0000:00:00.0", F_OK) == 0;
  if (chdir("/modules")) return;
  for (char *name = strtok(take_file("order"), "\n"); name; name = strtok(NULL, "\n")) {
    int file = open(name, O_RDONLY);
    if ((has_pci || strncmp(name, "virtio_pci", 10)) && syscall(SYS_finit_module, file, "", 0)) perror(name);
    close(file);
    unlink(name);
  }
}

// `where` is guest or container.
bool run_driver_script(const char *where) {
  char *args[] = {"sh", "-c", driver_script, (char *)where, NULL};
  Program script = {.args = {args, 4}, .user = "", .workdir = "/", .builtin = true};
  int status = 1;
  waitpid(spawn_on_console(&script, NULL), &status, 0);
  errno = 0;
  return status == 0;
}

static bool load_driver(const char *device) {
  return mount_driver(device) && (run_driver_script("guest") || fail("cannot load the driver image"));
}

// One step of the host's "run" message. `user` comes before the steps that need the account.
static bool set_up(const char *tag, Message *message, Account *account) {
  const char *first = field(message), *flaw;
  errno = 0;
  if (is(tag, "user")) return !(flaw = find_account(command.user = first, account)) || (errno = 0, fail("%s: %s", first, flaw));
  if (is(tag, "hostname")) return sethostname(first, strlen(first)) == 0;
  if (is(tag, "port")) return (ports[port_count++] = atoi(first)) > 0;
  if (is(tag, "shm")) return mount(NULL, "/dev/shm", NULL, MS_REMOUNT | MS_NOSUID | MS_NODEV, first) == 0 || fail("cannot size /dev/shm");
  if (is(tag, "folder")) return make_folders(first), chmod(first, 01777) == 0 || fail("cannot make %s", first);
  if (is(tag, "driver")) return load_driver(first);
  const char *second = field(message);
  if (is(tag, "network")) return start_network(first, atoi(second), field(message));
  if (is(tag, "volume")) return mount_volume(first, second, is(field(message), "ro"), account);
  if (is(tag, "file")) return place_file(first, second, 0644, NULL);
  if (is(tag, "secret")) return place_file(first, second, 0400, account);
  return fail("unknown step %s", tag);
}

static void run(const Message *original) {
  // The command's fields point into this for good.
  size_t size = original->end - original->at;
  Message message = {.at = memcpy(malloc(size + 1), original->at, size + 1)};
  Account account = {0};
  bool fine = true, started = false, is_pod = false;
  message.end = message.at + size;
  for (char *tag; fine && *(tag = field(&message));) {
    if ((is_pod = is(tag, "pod"))) fine = read_pod(&message);
    else fine = (!is(tag, "user") && read_program_field(&command, tag, &message)) || set_up(tag, &message, &account);
  }
  if (fine) make_folders(command.workdir);
  if (fine && (command_pid = is_pod ? start_pod() : spawn_on_console(&command, &started)) < 0) fail("cannot start the command");
  if (started || (is_pod && command_pid > 0)) say("running");
  if (!is(state, "failed")) return;
  tcdrain(1);
  say("failed");
}

static void power_off(void) {
  kill(-1, SIGKILL);
  write_file("/proc/sys/kernel/printk", "0", 0);
  freeze_disks();
  reboot(RB_POWER_OFF);
}

static void handle(Message *message) {
  const char *verb = message->verb;
  if (message->stream) handle_session(message);
  else if (is(verb, "hello")) {
    close_sessions();
    if (*config_revision) send_text("configured", 0, "%s", config_revision);
    say(state);
  } else if (is(verb, "config")) {
    const char *revision = field(message);
    if (!swap_config(message)) perror("weft: cannot write /run/weft/config");
    else send_text("configured", 0, "%s", strncpy(config_revision, revision, sizeof config_revision - 1));
  } else if (is(verb, "run")) {
    if (is(state, "waiting") && !command_pid && !stopping) run(message);
  } else if (is(verb, "resume")) {
    *config_revision = 0;
    close_sessions();
    if (resume(message)) send_text("resumed", 0, "");
    else say("failed");
  } else if (is(verb, "stop")) {
    stopping = true;
    if (command_pid <= 0) command_code = 128 + SIGTERM;
    else if (command_code < 0) kill(command_pid, SIGTERM);
  } else if (is(verb, "proceed")) let_pod_proceed(command_code < 0 ? command_pid : 0);
  else if (is(verb, "poweroff")) power_off();
}

// Returns how long until it is worth looking again, in milliseconds.
static int follow_command(void) {
  static int tries, group_told;
  int status;
  for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
    if (pid == command_pid && command_code < 0) command_code = exit_code(status);
    else session_ended(pid, status);
  }
  if (is(state, "exited") || is(state, "failed")) return -1;
  if (command_code >= 0) {
    // What is left of the grace time is for the rest of its group, such as a server under a shell.
    if (stopping && command_pid > 0 && kill(-command_pid, group_told++ ? 0 : SIGTERM) == 0) return 50;
    tcdrain(1);
    sprintf(detail, "%d", command_code);
    say("exited");
  } else if (is(state, "running")) {
    while (port_count > 0 && (listens(ports[port_count - 1]) || expose_pod_port(ports[port_count - 1]))) port_count--;
    if (port_count > 0) return ++tries < 200 ? 50 : 1000;
    if (!pod_holds_back()) say("ready");
  }
  return -1;
}

static int watch_children(void) {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGCHLD);
  sigaddset(&signals, SIGPIPE);
  sigprocmask(SIG_BLOCK, &signals, NULL);
  return signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK);
}

static void boot(void) {
  struct termios mode;
  struct rlimit files = {1 << 20, 1 << 20}, unlimited = {RLIM_INFINITY, RLIM_INFINITY};
  mount("sysfs", "/sys", "sysfs", 0, NULL);
  mount("devtmpfs", "/dev", "devtmpfs", 0, NULL);
  // Any user may open /dev/stdout, which leads here. Its bytes reach the log as they were written.
  chmod("/dev/console", 0666);
  tcgetattr(1, &mode);
  mode.c_oflag &= ~OPOST;
  tcsetattr(1, TCSANOW, &mode);
  setrlimit(RLIMIT_NOFILE, &files);
  setrlimit(RLIMIT_MEMLOCK, &unlimited);
  busybox = open("/busybox", O_RDONLY | O_CLOEXEC);
  driver_script = take_file("/driver.sh");
  load_modules();
  open_channel();
  if (!mount_root() && !*detail) fail("cannot set up the root");
  say(state);
}

int main(void) {
  static struct pollfd fds[2 + 3 * MOST_SESSIONS];
  struct signalfd_siginfo ignored;
  int children = watch_children();
  bool connected = true;
  boot();
  for (;;) {
    int patience = follow_command();
    serve_sessions();
    bool held_back = channel_is_backed_up();
    flush_channel();
    if (held_back && !channel_is_backed_up()) patience = 0;
    // While no daemon is connected the port is always "ready", so it is only looked at now and then.
    fds[0].fd = connected ? channel : -1;
    fds[0].events = POLLIN | (channel_has_output() ? POLLOUT : 0);
    fds[1].fd = children;
    fds[1].events = POLLIN;
    poll(fds, 2 + watch_sessions(fds + 2), connected || (patience >= 0 && patience < 200) ? patience : 200);
    while (read(children, &ignored, sizeof ignored) > 0) {}
    connected = !(fds[0].revents & POLLHUP);
    if (!connected) {
      close_sessions();
      drop_output();
    }
    read_channel(handle);
  }
}
