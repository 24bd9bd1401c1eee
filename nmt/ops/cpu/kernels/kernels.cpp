// Built once for each instruction set, as a plain C library that knows neither Python nor torch.
// A kernel returns false if it has run out of memory.
#define EXPORTED extern "C" __attribute__((visibility("default"))) bool

#include "attention.h"
#include "lstm_cell.h"
#include "linear.h"
#include "training_gemm.h"
#include "norm.h"
#include "rows.h"
#include "search.h"
#include "varlen_attention.h"
#include "skipgram.h"
#include "sparse_gemm.h"
#include "stack.h"

// Raise it here and in native.py with any change to an argument or a layout, so that an old build is never called.
EXPORTED has_interface(int version) { return version == 8; }
