// jailer STEP... -- PROGRAM ARGUMENT...
//
// Takes its steps in order, as root, and then becomes PROGRAM. QEMU cannot do this for itself: its sandbox forbids
// changing user, and doing so would clear the signal that ends it with its watchdog. Node cannot open a tap.
//
//   read FD PATH, write FD PATH, append FD PATH   open a file as FD
//   share FD PATH    the same, for a file or folder that PROGRAM opens again as /proc/self/fd/FD
//   listen FD PATH   a listening unix socket
//   dial FD PATH     a connection to one, which is dead if nobody listens
//   tap FD NAME      a tap that exists
//   point FD PATH    a way to connect to the unix socket PATH, as /proc/self/fd/FD
//   memory FD BYTES  a file in memory, which keeps that size
//   fill FD PATH     copy the sparse file PATH into that one
//   user FIRST       PROGRAM runs as user and group FIRST plus its process id, which no other live process has
//   group GID        and in this group too
//   offline          a network namespace with nothing in it
//   root FOLDER      an empty root, built over FOLDER in a mount namespace
//   bind PATH        the host's PATH, read-only, in that root
//   device PATH      the user's own node for the host's device, in that root
//   enter FOLDER     leave the host's root for that one. FOLDER is empty there, and shows an admin whose process it is
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <limits.h>
#include <net/if.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

// From the kernel's headers, which do not come with the C library.
#define TUNSETIFF 0x400454ca
#define ALLOW_SEALING 2
#define ADD_SEALS 1033
#define FIXED_SIZE (0x2 /* F_SEAL_SHRINK */ | 0x4 /* F_SEAL_GROW */)
#define TAP_FLAGS (0x0002 /* IFF_TAP */ | 0x1000 /* IFF_NO_PI */ | 0x4000 /* IFF_VNET_HDR */)

static uid_t user;
static gid_t group;
static int group_count;

static long must(long result, const char *action, const char *what) {
  if (result < 0) {
    const char *words[] = {"weft-jailer: cannot ", action, " ", what, ": ", strerror(errno), "\n"};
    for (int n = 0; n < 7; n++) fputs(words[n], stderr);
    exit(1);
  }
  return result;
}

static void place(int fd, const char *number) {
  if (fd == atoi(number)) return;
  must(dup2(fd, atoi(number)), "take descriptor", number);
  close(fd);
}

static int open_file(const char *path, int flags) { return must(open(path, flags, 0600), "open", path); }

// Opening it again checks its mode again, so a file that only root may read is handed over as a copy.
static int open_shared(const char *path) {
  struct stat about;
  int fd = open_file(path, O_RDONLY);
  must(fstat(fd, &about), "look at", path);
  if (!S_ISREG(about.st_mode) || about.st_mode & S_IROTH) return fd;
  int copy = must(syscall(SYS_memfd_create, "copy", 0), "copy", path);
  while (must(sendfile(copy, fd, NULL, 1 << 30), "copy", path) > 0) continue;
  close(fd);
  return copy;
}

static int open_memory(const char *bytes) {
  int fd = must(syscall(SYS_memfd_create, "weft-ram", ALLOW_SEALING), "make", "the guest's memory");
  must(ftruncate(fd, atoll(bytes)), "size", "the guest's memory");
  must(fcntl(fd, ADD_SEALS, FIXED_SIZE), "seal", "the guest's memory");
  return fd;
}

// QEMU opens the file behind a guest's RAM for writing even to map it privately, so it never gets a snapshot's own.
static void fill(int memory, const char *path) {
  int fd = open_file(path, O_RDONLY);
  off_t at = 0;
  while ((at = lseek(fd, at, SEEK_DATA)) >= 0) {
    off_t end = must(lseek(fd, at, SEEK_HOLE), "copy", path);
    must(lseek(memory, at, SEEK_SET), "copy", path);
    while (at < end && must(sendfile(memory, fd, &at, end - at), "copy", path) > 0) continue;
  }
  if (errno != ENXIO) must(-1, "copy", path);
  close(fd);
}

static int open_socket(const char *path) {
  struct sockaddr_un address = {AF_UNIX};
  strncpy(address.sun_path, path, sizeof address.sun_path - 1);
  int fd = must(socket(AF_UNIX, SOCK_STREAM, 0), "make", path);
  unlink(path);
  must(bind(fd, (struct sockaddr *)&address, sizeof address), "bind", path);
  must(listen(fd, 1), "listen on", path);
  return fd;
}

static int dial_socket(const char *path) {
  struct sockaddr_un address = {AF_UNIX};
  strncpy(address.sun_path, path, sizeof address.sun_path - 1);
  int ends[2], fd = must(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0), "make", path);
  if (connect(fd, (struct sockaddr *)&address, sizeof address) == 0) return fd;
  close(fd);
  must(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), "make", path);
  close(ends[1]);
  return ends[0];
}

static int open_tap(const char *name) {
  struct ifreq request;
  memset(&request, 0, sizeof request);
  strncpy(request.ifr_name, name, IFNAMSIZ - 1);
  request.ifr_flags = TAP_FLAGS;
  int fd = open_file("/dev/net/tun", O_RDWR);
  must(ioctl(fd, TUNSETIFF, &request), "attach to", name);
  return fd;
}

static void begin_root(const char *folder) {
  must(unshare(CLONE_NEWNS | CLONE_NEWIPC | CLONE_NEWUTS), "make", "namespaces");
  must(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL), "part from", "the host's mounts");
  must(mount("weft", folder, "tmpfs", MS_NOSUID, "mode=755,size=64k"), "mount a root on", folder);
  must(chdir(folder), "enter", folder);
  umask(022);
}

// The host's `path` as a path in the new root, with the folders above it made.
static const char *inside(const char *path) {
  static char relative[PATH_MAX];
  strncpy(relative, path + 1, sizeof relative - 1);
  for (char *slash = relative; (slash = strchr(slash, '/')); *slash++ = '/') {
    *slash = 0;
    mkdir(relative, 0755);
  }
  return relative;
}

static void bind_path(const char *path) {
  struct stat about;
  must(stat(path, &about), "look at", path);
  const char *target = inside(path);
  if (S_ISDIR(about.st_mode)) mkdir(target, 0755);
  else mknod(target, S_IFREG | 0644, 0);
  must(mount(path, target, NULL, MS_BIND, NULL), "bind", path);
  must(mount(NULL, target, NULL, MS_REMOUNT | MS_BIND | MS_RDONLY | MS_NOSUID | MS_NODEV, NULL), "protect", path);
}

static void copy_device(const char *path) {
  struct stat about;
  must(stat(path, &about), "look at", path);
  const char *target = inside(path);
  must(mknod(target, S_IFCHR | 0600, about.st_rdev), "make", path);
  must(chown(target, user, user), "hand over", path);
}

static void enter_root(const char *folder) {
  mkdir(inside(folder), 0755);
  mkdir("proc", 0755);
  must(mount("proc", "proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, "hidepid=2"), "mount", "/proc");
  must(syscall(SYS_pivot_root, ".", "."), "change", "root");
  must(umount2(".", MNT_DETACH), "let go of", "the host's root");
  must(chdir(folder), "enter", folder);
}

static void drop_root(void) {
  int death_signal = 0;
  pid_t parent = getppid();
  must(prctl(PR_GET_PDEATHSIG, &death_signal, 0L, 0L, 0L), "read", "the parent-death signal");
  must(setgroups(group_count, &group), "leave", "root's groups");
  must(setresgid(user, user, user), "change", "group");
  must(setresuid(user, user, user), "change", "user");
  if (!death_signal) return;
  // The kernel has just cleared it, and a parent that died meanwhile sent none.
  must(prctl(PR_SET_PDEATHSIG, (long)death_signal, 0L, 0L, 0L), "restore", "the parent-death signal");
  if (getppid() != parent) exit(1);
}

// Returns how many words the step took.
static int take_step(char **word) {
  const char *step = word[0];
  if (!strcmp(step, "offline")) return must(unshare(CLONE_NEWNET), "make", "a network namespace"), 1;
  if (word[1]) {
    if (!strcmp(step, "user")) return user = atol(word[1]) + getpid(), 2;
    if (!strcmp(step, "group")) return group = atol(word[1]), group_count = 1, 2;
    if (!strcmp(step, "root")) return begin_root(word[1]), 2;
    if (!strcmp(step, "enter")) return enter_root(word[1]), 2;
    if (!strcmp(step, "bind")) return bind_path(word[1]), 2;
    if (!strcmp(step, "device")) return copy_device(word[1]), 2;
  }
  if (word[1] && word[2]) {
    if (!strcmp(step, "read")) return place(open_file(word[2], O_RDONLY), word[1]), 3;
    if (!strcmp(step, "write")) return place(open_file(word[2], O_RDWR), word[1]), 3;
    if (!strcmp(step, "append")) return place(open_file(word[2], O_WRONLY | O_APPEND | O_CREAT), word[1]), 3;
    if (!strcmp(step, "share")) return place(open_shared(word[2]), word[1]), 3;
    if (!strcmp(step, "listen")) return place(open_socket(word[2]), word[1]), 3;
    if (!strcmp(step, "dial")) return place(dial_socket(word[2]), word[1]), 3;
    if (!strcmp(step, "point")) return place(open_file(word[2], O_PATH), word[1]), 3;
    if (!strcmp(step, "memory")) return place(open_memory(word[2]), word[1]), 3;
    if (!strcmp(step, "fill")) return fill(atoi(word[1]), word[2]), 3;
    if (!strcmp(step, "tap")) return place(open_tap(word[2]), word[1]), 3;
  }
  errno = EINVAL;
  return must(-1, "take the step", step);
}

int main(int count, char **words) {
  int at = 1;
  while (at < count && strcmp(words[at], "--")) at += take_step(words + at);
  errno = EINVAL;
  if (at + 1 >= count) must(-1, "find", "a program to run");
  // A core dump would put a guest's memory on the host's disk.
  struct rlimit none = {0, 0};
  must(setrlimit(RLIMIT_CORE, &none), "turn off", "core dumps");
  if (user) drop_root();
  must(prctl(PR_SET_NO_NEW_PRIVS, 1L, 0L, 0L, 0L), "give up", "new privileges");
  return must(execv(words[at + 1], words + at + 1), "run", words[at + 1]);
}
