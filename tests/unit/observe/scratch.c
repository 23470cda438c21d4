#include "scratch.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static char folder[64];
static int captured_fd;
static int original_fd = -1;

static void clear_environment(void)
{
    for (char **entry = environ; *entry != NULL;) {
        char name[128];
        if (sscanf(*entry, "%127[^=]", name) == 1 && strncmp(name, "RDMAPROXY_", 10) == 0) {
            unsetenv(name);
            entry = environ;
        } else {
            entry++;
        }
    }
}

int scratch_enter(void **state)
{
    (void)state;
    snprintf(folder, sizeof(folder), "/tmp/rdmaproxy-test.XXXXXX");
    if (mkdtemp(folder) == NULL || chdir(folder) != 0)
        return -1;
    clear_environment();
    rp_log_set_callback(NULL, NULL);
    for (uint32_t i = 0; rp_setting_name(i) != NULL; i++)
        rp_setting_set(rp_setting_name(i), NULL);
    return rp_settings_load(NULL, NULL, NULL) == RP_OK ? rp_log_reopen() : -1;
}

int scratch_leave(void **state)
{
    (void)state;
    if (original_fd >= 0)
        fputs(capture_end(), stderr);
    DIR *entries = opendir(folder);
    if (entries == NULL)
        return -1;
    for (const struct dirent *entry; (entry = readdir(entries)) != NULL;)
        unlink(entry->d_name);
    closedir(entries);
    return chdir("/") == 0 ? rmdir(folder) : -1;
}

void write_file(const char *path, const char *text)
{
    const int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    assert_int_equal(write(fd, text, strlen(text)), strlen(text));
    close(fd);
}

const char *read_file(const char *path)
{
    static char text[1 << 20];
    const int fd = open(path, O_RDONLY | O_CLOEXEC);
    const ssize_t length = fd >= 0 ? read(fd, text, sizeof(text) - 1) : -1;
    assert_in_range(length, 0, sizeof(text) - 2);
    text[length > 0 ? length : 0] = '\0';
    if (fd >= 0)
        close(fd);
    return text;
}

size_t count_lines(const char *text)
{
    size_t count = 0;
    for (; *text != '\0'; text++)
        count += *text == '\n';
    return count;
}

void capture_begin(int fd)
{
    fflush(NULL);
    const int file = open("captured", O_WRONLY | O_CREAT | O_TRUNC | O_APPEND | O_CLOEXEC, 0600);
    assert_true(file >= 0);
    captured_fd = fd;
    original_fd = dup(fd);
    if (file >= 0) {
        dup2(file, fd);
        close(file);
    }
}

const char *capture_end(void)
{
    fflush(NULL);
    dup2(original_fd, captured_fd);
    close(original_fd);
    original_fd = -1;
    return read_file("captured");
}
