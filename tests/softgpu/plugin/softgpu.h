/* A ggml backend that says it is a discrete GPU, and allocates from a pool that several processes share.
 *
 * It needs no ggml headers and links to nothing of ggml's. It takes the CPU backend's tables of functions from the
 * process that loads it, and replaces some of their slots. So one build serves llama.cpp and Ollama's patched ggml.
 * The slots follow version 2 of the backend API, in ggml's src/ggml-backend-impl.h.
 *
 *   LD_PRELOAD           This library. Ollama needs it in GGML_BACKEND_PATH too.
 *   SOFTGPU              The pool's folder.
 *   SOFTGPU_COMPUTES     If set, the arithmetic is really done, on the CPU. Otherwise buffers are hollow.
 *   SOFTGPU_CONTEXT_MIB  Charged with a process's first buffer on a card, as a runtime's own context is.
 *   SOFTGPU_STEP_MS      How long each graph takes when nothing is computed.
 */
#pragma once
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))

/* Calls the function ggml_NAME of the process that loaded this library. */
#define GGML(result, name, ...) ((result (*)())dlsym(cpu_library, "ggml_" name))(__VA_ARGS__)

enum {
    MOST_CARDS = 4, /* pool.py reads records of this length. */
    MOST_SLOTS = 32 /* No structure of ggml's that is handled here has more pointers. */
};

/* Each of ggml's objects is a table of functions followed by a few pointers, so it is handled as an array of slots. */
typedef struct {
    void *device[MOST_SLOTS]; /* This comes first, so that a pointer to the device is a pointer to the card. */
    void *buffer_type[MOST_SLOTS];
    int number; /* The card's place in the pool. */
    char name[32], id[32], pci_address[32];
} Card;

/* ggml.c */
extern void *cpu_library;
int slot_of(void **object, void *value);
long setting(const char *name);
bool is_hollow(void);

/* pool.c */
int pool_open(void);
size_t pool_total(int card);
size_t pool_free(int card);
bool pool_take(int card, size_t bytes);
void pool_give_back(int card, size_t bytes);

/* buffers.c */
void fill_buffer_type(Card *card, bool is_ollama);
void make_host_buffers_hollow(void);
