#include "init.h"

#define BLKGETSIZE_BYTES 0x80081272
#define EXT4_RESIZE 0x40086610
#define FREEZE 0xc0045877

static int writable[32], writable_count;

// The host only makes a disk's file longer. It never reads a file system that a tenant has written.
static bool mount_disk(const char *device, const char *path, bool read_only) {
  // A journal cannot be replayed on a read-only disk.
  if (mount(device, path, "ext4", read_only ? MS_RDONLY : 0, read_only ? "noload" : "noinit_itable")) return false;
  if (read_only) return true;
  int disk = open(device, O_RDONLY), folder = writable[writable_count++] = open(path, O_RDONLY | O_CLOEXEC);
  unsigned long long bytes = 0;
  unsigned blocks_now = 0;
  if (ioctl(disk, BLKGETSIZE_BYTES, &bytes) == 0 && pread(disk, &blocks_now, 4, 1028) == 4) {
    unsigned long long blocks = bytes / 4096;
    if ((unsigned)blocks != blocks_now && ioctl(folder, EXT4_RESIZE, &blocks)) perror("weft: cannot grow a disk");
  }
  close(disk);
  return true;
}

static bool mount_at(const char *type, const char *path, unsigned long flags, const char *options) {
  return (make_folders(path) && mount(type, path, type, flags, options) == 0) || fail("cannot mount %s", path);
}

bool mount_root(void) {
  struct stat top;
  if (mount("/dev/vda", "/image", "squashfs", MS_RDONLY, NULL) || stat("/image", &top)) return fail("cannot mount the image");
  if (!mount_disk("/dev/vdb", "/scratch", false)) return fail("cannot mount the scratch disk");
  // The upper folder gives / its owner and mode.
  if (mkdir("/scratch/upper", top.st_mode) == 0 && chown("/scratch/upper", top.st_uid, top.st_gid)) return fail("cannot set up /");
  mkdir("/scratch/work", 0700);
  if (!mount_at("overlay", "/root", 0, "lowerdir=/image,upperdir=/scratch/upper,workdir=/scratch/work")) return false;
  if (chdir("/root") || mount(".", "/", NULL, MS_MOVE, NULL) || chroot(".")) return fail("cannot enter the image");
  if (!mount_at("proc", "/proc", 0, NULL) || !mount_at("sysfs", "/sys", 0, NULL) || !mount_at("devtmpfs", "/dev", 0, NULL)) return false;
  // A kernel may lack these two.
  mount("cgroup2", "/sys/fs/cgroup", "cgroup2", 0, NULL);
  if (mkdir("/dev/mqueue", 0755) == 0) mount("mqueue", "/dev/mqueue", "mqueue", 0, NULL);
  return mount_at("devpts", "/dev/pts", 0, "gid=5,mode=620") && mount_at("tmpfs", "/dev/shm", MS_NOSUID | MS_NODEV, "mode=1777") &&
         mount_at("tmpfs", "/run/weft", MS_NODEV, "mode=755") && make_folders("/run/weft/config") &&
         !symlink("/proc/self/fd", "/dev/fd") && !symlink("fd/0", "/dev/stdin") && !symlink("fd/1", "/dev/stdout") &&
         !symlink("fd/2", "/dev/stderr");
}

bool mount_driver(const char *device) {
  const char *path = "/run/weft/driver";
  return (make_folders(path) && mount(device, path, "squashfs", MS_RDONLY, NULL) == 0) || fail("cannot mount the driver image");
}

// `options` is "image" or "scratch" for those disks, and otherwise those of a tmpfs.
bool mount_filesystem(const char *device, const char *path, const char *options) {
  bool image = is(options, "image"), scratch = is(options, "scratch");
  const char *type = image ? "squashfs" : scratch ? "ext4" : "tmpfs";
  return (make_folders(path) && mount(device, path, type, image ? MS_RDONLY : 0, image || scratch ? NULL : options) == 0) || fail("cannot mount %s", path);
}

bool mount_volume(const char *device, const char *path, bool read_only, const Account *owner) {
  struct stat covered = {.st_uid = owner->uid, .st_gid = owner->gid, .st_mode = 0755};
  stat(path, &covered);
  if (!make_folders(path) || !mount_disk(device, path, read_only)) return fail("cannot mount a volume at %s", path);
  if (read_only) return true;
  // A volume that was never used takes the owner of the folder that it covers. Databases refuse one that is not empty.
  int top = writable[writable_count - 1];
  struct stat fresh;
  if (fstat(top, &fresh) || fresh.st_nlink != 3 || unlinkat(top, "lost+found", AT_REMOVEDIR)) return true;
  return !(fchown(top, covered.st_uid, covered.st_gid) || fchmod(top, covered.st_mode)) || fail("cannot set up %s", path);
}

// Leaves each file system clean, however busy it is.
void freeze_disks(void) {
  sync();
  for (int index = 0; index < writable_count; index++) ioctl(writable[index], FREEZE, 0);
}
