#include "init.h"
#include <dirent.h>
#include <limits.h>

#define EXCHANGE 2

static void make_parents(const char *path, const Account *owner) {
  char folder[PATH_MAX];
  snprintf(folder, sizeof folder, "%s", path);
  for (char *slash = folder; *slash && (slash = strchr(slash + 1, '/')); *slash = '/') {
    *slash = 0;
    if (mkdir(folder, 0755) == 0 && owner && chown(folder, owner->uid, owner->gid)) perror(folder);
  }
}

bool make_folders(const char *path) {
  if (access(path, F_OK) == 0) return true;
  make_parents(path, NULL);
  return mkdir(path, 0755) == 0 || errno == EEXIST;
}

bool write_file(const char *path, const char *text, mode_t mode) {
  int file = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, mode);
  bool whole = file >= 0 && write(file, text, strlen(text)) == (ssize_t)strlen(text);
  close(file);
  return whole;
}

// What is made in it belongs to `group`, unless that is 0.
bool make_shared_folder(const char *path, gid_t group) {
  return (make_folders(path) && chown(path, 0, group) == 0 && chmod(path, group ? 02777 : 0777) == 0) || fail("cannot make %s", path);
}

bool write_hex(const char *path, const char *hex, mode_t mode, gid_t group) {
  make_parents(path, NULL);
  FILE *file = fopen(path, "we");
  for (; file && hex[0] && hex[1]; hex += 2) putc(((hex[0] & 15) + 9 * (hex[0] > '9')) << 4 | ((hex[1] & 15) + 9 * (hex[1] > '9')), file);
  return (file && fclose(file) == 0 && chown(path, 0, group) == 0 && chmod(path, mode) == 0) || fail("cannot write %s", path);
}

void make_mount_point(const char *path, const Account *owner) {
  if (access(path, F_OK) == 0) return;
  // Images often have a link that leads nowhere as their resolv.conf.
  unlink(path);
  make_parents(path, owner);
  write_file(path, "", 0644);
}

// The paths of the first files that were placed, which are those that a resumed guest gets anew.
static const char *placed[8];

// The text stays in memory, and is mounted over `path`. So it is new at each boot, and a secret never reaches a disk.
bool place_file(const char *path, const char *text, mode_t mode, const Account *owner) {
  static int count;
  char source[64];
  if (count < 8) placed[count] = path;
  sprintf(source, "/run/weft/.files/%d", count++);
  mkdir("/run/weft/.files", 0700);
  make_mount_point(path, owner);
  bool written = write_file(source, text, mode) && !(owner && chown(source, owner->uid, owner->gid));
  return (written && mount(source, path, NULL, MS_BIND, NULL) == 0) || fail("cannot put a file at %s", path);
}

// Not through `path`: a secret or a volume may have been mounted over it.
bool rewrite_file(const char *path, const char *text) {
  char source[64];
  int index = 0;
  while (index < 8 && !(placed[index] && is(placed[index], path))) index++;
  sprintf(source, "/run/weft/.files/%d", index);
  return (index < 8 && write_file(source, text, 0644)) || fail("cannot write %s", path);
}

// Two folders change places, so a reader sees all of one revision. The old one stays whole until the next change.
bool swap_config(Message *message) {
  const char *spare = "/run/weft/.config";
  char path[PATH_MAX];
  mkdir(spare, 0755);
  DIR *old = opendir(spare);
  if (!old) return false;
  for (struct dirent *entry; (entry = readdir(old));) unlinkat(dirfd(old), entry->d_name, 0);
  closedir(old);
  if (rmdir(spare) == 0) mkdir(spare, 0755);
  for (char *key; *(key = field(message));) {
    snprintf(path, sizeof path, "%s/%s", spare, key);
    if (!write_file(path, field(message), 0644)) return false;
  }
  return syscall(SYS_renameat2, AT_FDCWD, spare, AT_FDCWD, "/run/weft/config", EXCHANGE) == 0;
}
