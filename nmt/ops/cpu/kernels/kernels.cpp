// Built once for each instruction set, as a plain C library that knows neither Python nor torch.
// A kernel returns false if it has run out of memory.
#define EXPORTED extern "C" __attribute__((visibility("default"))) bool

#include "attention.h"
#include "cell.h"
#include "linear.h"
#include "matrix.h"
#include "norm.h"
#include "rows.h"
#include "search.h"
#include "sentence_attention.h"
#include "skipgram.h"
#include "sparse.h"
#include "stack.h"

// Raise it here and in native.py with any change to an argument or a layout, so that an old build is never called.
EXPORTED has_interface(int version) { return version == 8; }
