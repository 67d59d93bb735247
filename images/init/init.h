// Process 1 of every guest. It is linked statically, so it needs nothing from the image. The host decides what to run
// and how; src/vmm/channel.ts lists the messages.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define is(text, other) (strcmp(text, other) == 0)

// A message from the host. Most payloads are fields that each end with a NUL.
typedef struct {
  const char *verb;
  unsigned stream;
  char *at, *end;
} Message;

typedef struct {
  char **items;
  int count;
} List;

typedef struct {
  List args, env;
  const char *user, *workdir;
  // Run the built-in busybox, and not a program of the image's.
  bool builtin;
  // For a container. It either gets namespaces of its own, which `prepare` fills, or enters those of a process.
  const char *(*prepare)(void);
  pid_t enter;
  List groups, dropped_capabilities;
  bool not_root, no_new_privileges;
} Program;

// It runs `args`, or else connects to `port` and sends `request` if there is one.
typedef struct {
  bool present;
  long delay_ms, period_ms, timeout_ms;
  int threshold, port;
  const char *request;
  List args;
} Probe;

enum { STARTUP, READINESS, LIVENESS, POST_START, PRE_STOP, PROBE_COUNT };

typedef struct {
  pid_t pid;
  bool started, ready;
} ContainerState;

typedef struct {
  // `role` is init, sidecar or main.
  const char *name, *image, *folder, *role, *restart;
  Program program;
  // In threes: the source, the target, and ro or rw.
  List mounts;
  bool read_only;
  Probe probes[PROBE_COUNT];
  volatile ContainerState *state;
} Container;

typedef struct {
  uid_t uid;
  gid_t gid, groups[256];
  int group_count;
  char home[1024];
} Account;

// channel.c
extern int channel;
void open_channel(void);
bool channel_is_backed_up(void);
bool channel_has_output(void);
void send_bytes(const char *verb, unsigned stream, const char *bytes, size_t length);
void send_text(const char *verb, unsigned stream, const char *format, ...);
void flush_channel(void);
void drop_output(void);
void read_channel(void (*handle)(Message *));
char *field(Message *message);

// containers.c
int keep_container(const Container *container, long grace_ms, volatile int *retries);

// main.c
extern Program command;
extern bool stopping;
bool run_driver_script(const char *where);
// Notes why the guest cannot start, with errno if that is set. Returns false.
bool fail(const char *format, ...);

// disks.c
bool mount_root(void);
bool mount_driver(const char *device);
bool mount_volume(const char *device, const char *path, bool read_only, const Account *owner);
bool mount_filesystem(const char *device, const char *path, const char *options);
void freeze_disks(void);

// files.c
bool make_folders(const char *path);
bool write_file(const char *path, const char *text, mode_t mode);
bool make_shared_folder(const char *path, gid_t group);
bool write_hex(const char *path, const char *hex, mode_t mode, gid_t group);
void make_mount_point(const char *path, const Account *owner);
bool place_file(const char *path, const char *text, mode_t mode, const Account *owner);
bool rewrite_file(const char *path, const char *text);
bool swap_config(Message *message);

// network.c
bool start_network(const char *address, int prefix_length, const char *gateway);
bool move_network(const char *address, int prefix_length, const char *gateway, const char *mac, int port);
bool listens(int port);
int connect_to(int port);
bool take_pod_address(const char *address);
bool link_to_peer(const char *link, const char *peer);
void forward_port(int port, int target);
bool expose_pod_port(int port);

// pod.c
extern bool told_to_stop;
long now_ms(void);
void nap_until(long due);
bool read_pod(Message *message);
pid_t start_pod(void);
void let_pod_proceed(pid_t pod);
bool pod_holds_back(void);
bool find_running_container(Program *program);

// programs.c
extern int busybox;
void append(List *list, const char *item);
bool read_program_field(Program *program, const char *tag, Message *message);
const char *find_account(const char *user, Account *account);
pid_t spawn(const Program *program, const int stdio[3], bool terminal, bool *started);
pid_t spawn_on_console(const Program *program, bool *started);
int exit_code(int status);

// resume.c
bool resume(Message *message);

// sessions.c
#define MOST_SESSIONS 128
void handle_session(Message *message);
int watch_sessions(struct pollfd *fds);
void serve_sessions(void);
void session_ended(pid_t pid, int status);
void close_sessions(void);
