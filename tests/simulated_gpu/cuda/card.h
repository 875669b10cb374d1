// The simulated cards and their memory, which the runtime, the driver and NVML share.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

#define MAX_CARDS 16
#define CARD_NAME "NVIDIA H100 80GB HBM3 (simulated)"
#define CUDA_RELEASE 13000

// A card's number is its place in the machine. A device's is its place in CUDA_VISIBLE_DEVICES.
int card_count(void);
int device_count(void);
int card_of(int device);
extern __thread int current_device;

size_t card_bytes(void);
size_t card_bytes_used(int card);  // By all processes.
void note_copy_to_host(size_t size);

// Device memory: a range of one process's memory file, which any process can map.
typedef struct {
  pid_t pid;
  int file;
  int card;
  off_t offset;
  size_t size;
} Block;

bool block_create(Block *block, int card, size_t size);  // False if the card is full.
void block_destroy(const Block *block);
void *block_map(const Block *block, void *address);  // At any address if that is NULL. Returns NULL on failure.
void poison(void *address, size_t size);

// The address ranges that CUDA knows of.
typedef enum { UNKNOWN, ALLOCATED, IMPORTED, MAPPED, PINNED, REGISTERED } Kind;
typedef struct {
  Kind kind;
  char *start;
  size_t size;
  int device;
  Block block;
} Range;

void range_add(Range range);
Range range_find(const void *address);
Range range_remove(const void *address);

// Copies to pinned memory that were queued, and that the host has not waited for yet.
void queue_copy(void *target, const void *source, size_t size);
void finish_copies(void);
