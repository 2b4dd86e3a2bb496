// A read-only FUSE view of a folder, in which every read waits first, as over a network.
// Usage: slow_mount FOLDER MILLISECONDS MOUNTPOINT
#define FUSE_USE_VERSION 312
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <stdlib.h>
#include <unistd.h>

#define LARGEST_READ (128 * 1024)

static int root;
static useconds_t delay;

static const char *inside(const char *path) { return path[1] ? path + 1 : "."; }

static void *on_init(struct fuse_conn_info *connection, struct fuse_config *config) {
    connection->max_read = LARGEST_READ;
    // As in libfuse 2. With it, the kernel lets no reader have more than twelve reads under way.
    connection->want &= ~FUSE_CAP_ASYNC_DIO;
    config->kernel_cache = 1;
    return NULL;
}

static int on_getattr(const char *path, struct stat *status, struct fuse_file_info *file) {
    return fstatat(root, inside(path), status, 0) ? -errno : 0;
}

static int on_readdir(const char *path, void *listing, fuse_fill_dir_t add, off_t offset,
                      struct fuse_file_info *file, enum fuse_readdir_flags flags) {
    DIR *folder = fdopendir(openat(root, inside(path), O_RDONLY));
    if (!folder) return -errno;
    for (struct dirent *entry; (entry = readdir(folder));) add(listing, entry->d_name, NULL, 0, 0);
    return closedir(folder);
}

static int on_open(const char *path, struct fuse_file_info *file) {
    int descriptor = openat(root, inside(path), O_RDONLY);
    file->fh = descriptor;
    return descriptor < 0 ? -errno : 0;
}

static int on_read(const char *path, char *out, size_t size, off_t offset,
                   struct fuse_file_info *file) {
    usleep(delay);
    ssize_t count = pread(file->fh, out, size, offset);
    return count < 0 ? -errno : count;
}

static int on_release(const char *path, struct fuse_file_info *file) { return close(file->fh); }

int main(int count, char **arguments) {
    static const struct fuse_operations operations = {
        .init = on_init, .getattr = on_getattr, .readdir = on_readdir,
        .open = on_open, .read = on_read, .release = on_release};
    if (count != 4 || (root = open(arguments[1], O_RDONLY | O_DIRECTORY)) < 0) return 2;
    delay = 1000 * atoi(arguments[2]);
    char *flags[] = {arguments[0], "-oro,max_read=131072"};
    struct fuse_args options = FUSE_ARGS_INIT(2, flags);
    struct fuse *fuse = fuse_new(&options, &operations, sizeof operations, NULL);
    if (!fuse || fuse_mount(fuse, arguments[3])) return 1;
    fuse_set_signal_handlers(fuse_get_session(fuse));
    struct fuse_loop_config *loop = fuse_loop_cfg_create();
    fuse_loop_cfg_set_max_threads(loop, 512);
    fuse_loop_mt(fuse, loop);
    fuse_unmount(fuse);
    return 0;
}
