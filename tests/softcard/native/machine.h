// The machine that runs Triton kernels, once translate.py has turned their IR into its instructions.
//
// Every value of a kernel is an array in one arena, and an instruction is one loop over such arrays. The loops are
// compiled here once, so a new kernel needs no compiler. An array holds int32, int64, float or double: a narrower
// integer is held sign-extended (a boolean as 0 or 1), and a narrower float as a float that is already rounded.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "races.h"

// An instruction's operands: numbers, and offsets of arrays. Each loop's comment lists its own.
struct Operands {
  const int64_t* words;
  char* arena;

  int64_t operator[](int index) const { return words[index]; }

  // Returns null for an operand that is absent.
  template <class T>
  T* array(int index) const {
    return words[index] < 0 ? nullptr : (T*)(arena + words[index]);
  }
};

using Loop = void (*)(Operands);
using Loops = std::map<std::string, Loop>;

// Thrown to end the kernel.
struct Fault {
  const char* why;
};

// To be called before global memory is touched.
void touch(Access access, int64_t address, int64_t bytes);

void add_elementwise_loops(Loops& loops);
void add_memory_loops(Loops& loops);
void add_product_loops(Loops& loops);
