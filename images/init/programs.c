// Starts programs as Docker does.
#include "init.h"
#include <grp.h>
#include <pwd.h>
#include <sched.h>
#include <sys/prctl.h>

int busybox = -1;

// `item` must outlive the list.
void append(List *list, const char *item) {
  list->items = realloc(list->items, (list->count + 2) * sizeof(char *));
  list->items[list->count++] = (char *)item;
  list->items[list->count] = NULL;
}

bool read_program_field(Program *program, const char *tag, Message *message) {
  if (is(tag, "arg")) append(&program->args, field(message));
  else if (is(tag, "env")) append(&program->env, field(message));
  else if (is(tag, "user")) program->user = field(message);
  else if (is(tag, "workdir")) program->workdir = field(message);
  else if (is(tag, "builtin")) program->builtin = true;
  else if (is(tag, "group")) append(&program->groups, field(message));
  else if (is(tag, "drop")) append(&program->dropped_capabilities, field(message));
  else if (is(tag, "not-root")) program->not_root = true;
  else if (is(tag, "no-new-privileges")) program->no_new_privileges = true;
  else return false;
  return true;
}

static bool is_number(const char *text) { return *text && !text[strspn(text, "0123456789")] && strtoull(text, NULL, 10) < 0xffffffff; }

// A FIFO or a device in its place would never end.
static FILE *open_table(const char *path) {
  struct stat kind;
  return stat(path, &kind) == 0 && S_ISREG(kind.st_mode) ? fopen(path, "re") : NULL;
}

// `user` is NAME or UID, perhaps with :GROUP or :GID. Returns what is wrong, or NULL.
const char *find_account(const char *user, Account *account) {
  char name[256];
  snprintf(name, sizeof name - 2, "%s%s", !*user || *user == ':' ? "0" : "", user);
  char *group = strchrnul(name, ':');
  if (*group) *group++ = 0;
  memset(account, 0, sizeof *account);
  account->uid = strtoul(name, NULL, 10);
  strcpy(account->home, "/");

  struct passwd *entry = NULL;
  FILE *file = open_table("/etc/passwd");
  while (file && (entry = fgetpwent(file)) && !(is_number(name) ? entry->pw_uid == account->uid : is(entry->pw_name, name))) {}
  if (file) fclose(file);
  if (!entry && is(name, "root")) account->uid = 0;
  else if (!entry && !is_number(name)) return "no such user in the image's /etc/passwd";
  if (entry) {
    account->uid = entry->pw_uid;
    account->gid = entry->pw_gid;
    snprintf(account->home, sizeof account->home, "%s", entry->pw_dir);
  }

  bool known = !*group || is_number(group);
  if (*group) account->gid = strtoul(group, NULL, 10);
  file = open_table("/etc/group");
  for (struct group *each; file && (each = fgetgrent(file));) {
    if (!known && (known = is(each->gr_name, group))) account->gid = each->gr_gid;
    for (char **member = each->gr_mem; entry && !*group && *member && account->group_count < 255; member++)
      if (is(*member, entry->pw_name)) account->groups[account->group_count++] = each->gr_gid;
  }
  if (file) fclose(file);
  account->groups[account->group_count++] = account->gid;
  return known ? NULL : "no such group in the image's /etc/group";
}

static int complain(const char *subject, const char *cause, int code) {
  fprintf(stderr, "weft: %s: %s\n", subject, cause);
  return code;
}

// Returns only if it fails, with the exit code.
static int become(const Program *program, bool terminal) {
  Account account;
  char root[64];
  sprintf(root, "/proc/%d/root", program->enter);
  const char *flaw = program->prepare ? program->prepare() : program->enter && chroot(root) ? "the container" : NULL;
  if (flaw) return fprintf(stderr, "weft: cannot set up %s: %s\n", flaw, strerror(errno)), 126;
  if ((flaw = find_account(program->user, &account))) return complain(program->user, flaw, 126);
  if (program->not_root && account.uid == 0) return complain("runAsNonRoot", "the image's user is root, so set runAsUser", 126);
  for (int at = 0; at < program->groups.count && account.group_count < 256; at++)
    account.groups[account.group_count++] = strtoul(program->groups.items[at], NULL, 10);
  for (int at = 0; at < program->dropped_capabilities.count; at++)
    prctl(PR_CAPBSET_DROP, atol(program->dropped_capabilities.items[at]), 0L, 0L, 0L);
  if (program->no_new_privileges) prctl(PR_SET_NO_NEW_PRIVS, 1L, 0L, 0L, 0L);
  // So that /dev/stdout can be opened again.
  for (int fd = terminal ? 2 : 0; fd < 3; fd++) {
    struct stat kind;
    if (fstat(fd, &kind) == 0 && (terminal || S_ISFIFO(kind.st_mode)) && fchown(fd, account.uid, -1)) break;
  }
  if (setgroups(account.group_count, account.groups) || setgid(account.gid) || setuid(account.uid))
    return complain(program->user, strerror(errno), 126);
  if (chdir(program->workdir)) return complain(program->workdir, strerror(errno), 126);
  clearenv();
  setenv("HOME", account.home, 1);
  for (int index = 0; index < program->env.count; index++) putenv(program->env.items[index]);
  char **args = program->args.items;
  if (program->builtin) fexecve(busybox, args, environ);
  else execvp(args[0], args);
  return errno == ENOENT ? complain(args[0], "no such program in the image", 127) : complain(args[0], strerror(errno), 126);
}

static bool join_processes(pid_t pid) {
  char path[64];
  sprintf(path, "/proc/%d/ns/pid", pid);
  int space = open(path, O_RDONLY | O_CLOEXEC), failed = setns(space, CLONE_NEWPID);
  close(space);
  return !failed;
}

// Among the processes of a container, if the program has one.
static pid_t fork_for(const Program *program) {
  if (!program->prepare && !program->enter) return fork();
  pid_t pid = (program->prepare ? unshare(CLONE_NEWPID) == 0 : join_processes(program->enter)) ? fork() : -1;
  if (pid != 0) join_processes(getpid());
  return pid;
}

// In a session of its own. With `started`, it waits to see whether the program itself got to run.
pid_t spawn(const Program *program, const int stdio[3], bool terminal, bool *started) {
  int report[2];
  char code;
  if (pipe2(report, O_CLOEXEC)) return -1;
  pid_t pid = fork_for(program);
  if (pid == 0) {
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    setsid();
    for (int fd = 0; fd < 3; fd++) dup2(stdio[fd], fd);
    if (terminal) ioctl(0, TIOCSCTTY, 0);
    code = become(program, terminal);
    _exit(started && write(report[1], &code, 1) < 0 ? 126 : code);
  }
  close(report[1]);
  if (started) *started = pid > 0 && read(report[0], &code, 1) == 0;
  close(report[0]);
  return pid;
}

pid_t spawn_on_console(const Program *program, bool *started) {
  int stdio[] = {open("/dev/null", O_RDONLY | O_CLOEXEC), open("/dev/console", O_WRONLY | O_CLOEXEC), 0};
  stdio[2] = stdio[1];
  pid_t pid = spawn(program, stdio, false, started);
  close(stdio[0]);
  close(stdio[1]);
  return pid;
}

int exit_code(int status) { return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status); }
