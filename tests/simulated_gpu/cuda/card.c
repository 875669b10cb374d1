#define _GNU_SOURCE
#include "card.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MAX_PROCESSES 4096
#define PAGE 4096
// Poison takes real memory, and an engine's cache can be most of the card.
#define MAX_POISON (32 << 20)

__thread int current_device;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// A parent may give its child a PYTHONPATH of its own, and the child must still find our sitecustomize.
__attribute__((constructor)) static void keep_startup_on_python_path(void) {
  const char *startup = getenv("SIMULATED_GPU_STARTUP"), *path = getenv("PYTHONPATH");
  char *joined;
  if (!startup || (path && strstr(path, startup))) return;
  if (!path || !*path)
    setenv("PYTHONPATH", startup, 1);
  else if (asprintf(&joined, "%s:%s", startup, path) > 0)
    setenv("PYTHONPATH", joined, 1);
}

static size_t setting(const char *name) {
  const char *value = getenv(name);
  return value ? strtoull(value, NULL, 10) : 0;
}

int card_count(void) { return setting("SIMULATED_GPU_COUNT"); }
size_t card_bytes(void) { return setting("SIMULATED_GPU_MEMORY_MIB") << 20; }

// As in CUDA, the variable is read once, and the list ends before its first invalid entry.
static int visible[MAX_CARDS], visible_count;

static void read_visible_devices(void) {
  const char *list = getenv("CUDA_VISIBLE_DEVICES");
  if (!list) {
    for (; visible_count < card_count(); visible_count++) visible[visible_count] = visible_count;
    return;
  }
  while (visible_count < MAX_CARDS) {
    char *end;
    long card = strtol(list, &end, 10);
    if (end == list || card < 0 || card >= card_count()) return;
    visible[visible_count++] = card;
    list = end + (*end == ',');
  }
}

int device_count(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, read_visible_devices);
  return visible_count;
}

int card_of(int device) { return device >= 0 && device < device_count() ? visible[device] : -1; }

// The ledger is a file that all processes map. Each has a row for what it holds, which counts while it lives.
typedef struct {
  pid_t pid;
  size_t used[MAX_CARDS];
  size_t copied_to_host;
} Row;

static Row *ledger(void) {
  static Row *rows;
  if (rows) return rows;
  const char *path = getenv("SIMULATED_GPU_LEDGER");
  size_t size = MAX_PROCESSES * sizeof(Row);
  int file = path ? open(path, O_RDWR) : -1;
  if (file < 0 || ftruncate(file, size)) {
    fprintf(stderr, "simulated GPU: cannot open %s; the process that began the simulation must outlive it\n", path);
    abort();
  }
  rows = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  return rows;
}

static Row *own_row(void) {
  for (Row *row = ledger(); row < ledger() + MAX_PROCESSES; row++)
    if (row->pid == getpid() || __sync_bool_compare_and_swap(&row->pid, 0, getpid())) return row;
  abort();
}

size_t card_bytes_used(int card) {
  size_t used = 0;
  for (Row *row = ledger(); row < ledger() + MAX_PROCESSES && row->pid; row++)
    if (row->used[card] && kill(row->pid, 0) == 0) used += row->used[card];
  return used;
}

void note_copy_to_host(size_t size) { __sync_fetch_and_add(&own_row()->copied_to_host, size); }

size_t machine_bytes_to_host(void) {
  size_t copied = 0;
  for (Row *row = ledger(); row < ledger() + MAX_PROCESSES && row->pid; row++) copied += row->copied_to_host;
  return copied;
}

bool block_create(Block *block, int card, size_t size) {
  static Block last;
  size = (size + PAGE - 1) / PAGE * PAGE;
  pthread_mutex_lock(&lock);
  if (last.pid != getpid()) last = (Block){.pid = getpid(), .file = memfd_create("simulated-gpu", MFD_CLOEXEC)};
  off_t offset = last.offset + last.size;
  bool fits = card_bytes_used(card) + size <= card_bytes() && ftruncate(last.file, offset + size) == 0;
  if (fits) {
    *block = last = (Block){last.pid, last.file, card, offset, size};
    own_row()->used[card] += size;
  }
  pthread_mutex_unlock(&lock);
  return fits;
}

void block_destroy(const Block *block) {
  if (block->pid != getpid()) return;  // A forked child must not free its parent's memory.
  fallocate(block->file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, block->offset, block->size);
  __sync_fetch_and_sub(&own_row()->used[block->card], block->size);
}

void *block_map(const Block *block, void *address) {
  char path[64];
  snprintf(path, sizeof path, "/proc/%d/fd/%d", block->pid, block->file);
  int file = open(path, O_RDWR);
  if (file < 0) return NULL;
  int flags = MAP_SHARED | (address ? MAP_FIXED : 0);
  void *mapped = mmap(address, block->size, PROT_READ | PROT_WRITE, flags, file, block->offset);
  close(file);
  return mapped == MAP_FAILED ? NULL : mapped;
}

// All bits set is NaN in every floating type, and -1 in every signed one.
void poison(void *address, size_t size) { memset(address, 0xFF, size < MAX_POISON ? size : MAX_POISON); }

static Range *ranges;
static size_t range_count;

void range_add(Range range) {
  pthread_mutex_lock(&lock);
  ranges = realloc(ranges, (range_count + 1) * sizeof(Range));
  ranges[range_count++] = range;
  pthread_mutex_unlock(&lock);
}

static Range look_up(const char *address, bool remove) {
  Range found = {UNKNOWN};
  pthread_mutex_lock(&lock);
  for (Range *range = ranges; range < ranges + range_count; range++) {
    if (address < range->start || address >= range->start + range->size) continue;
    found = *range;
    if (remove) *range = ranges[--range_count];
    break;
  }
  pthread_mutex_unlock(&lock);
  return found;
}

Range range_find(const void *address) { return look_up(address, false); }
Range range_remove(const void *address) { return look_up(address, true); }

// Until the host waits, the target holds poison. So code that reads it too early gets NaN every time.
typedef struct Copy {
  struct Copy *next;
  void *target;
  size_t size;
  char contents[];
} Copy;

static Copy *queued, **queue_end = &queued;

void queue_copy(void *target, const void *source, size_t size) {
  Copy *copy = malloc(sizeof(Copy) + size);
  *copy = (Copy){NULL, target, size};
  memcpy(copy->contents, source, size);
  pthread_mutex_lock(&lock);
  poison(target, size);
  *queue_end = copy;
  queue_end = &copy->next;
  pthread_mutex_unlock(&lock);
}

void finish_copies(void) {
  pthread_mutex_lock(&lock);
  while (queued) {
    Copy *copy = queued;
    memcpy(copy->target, copy->contents, copy->size);
    queued = copy->next;
    free(copy);
  }
  queue_end = &queued;
  pthread_mutex_unlock(&lock);
}
