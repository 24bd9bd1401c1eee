// Compiled once for each instruction set, as a plain C library that depends on neither Python nor torch. A kernel
// returns false if it runs out of memory.
#define EXPORTED extern "C" __attribute__((visibility("default"))) bool

#include "attention.h"
#include "lstm_cell.h"
#include "linear.h"
#include "training_gemm.h"
#include "norm.h"
#include "rows.h"
#include "search.h"
#include "shortlist.h"
#include "varlen_attention.h"
#include "skipgram.h"
#include "sparse_gemm.h"
#include "stack.h"

// Raise the version here and in native.py when a name, argument or struct changes, so that no old build is called.
EXPORTED has_interface(int version) { return version == 10; }
