// Matmul on a matrix extension: AMX in the avx512 build, and i8mm in the neon build. Each has a source file that
// defines the names below. TOKENMILL_EXTENSION is defined if the build has one.
#pragma once
#include "tiles.h"

namespace TOKENMILL {

// Tokens in the extension's tile.
constexpr int kExtensionTokens = kLanes;

#ifdef TOKENMILL_EXTENSION

bool processor_has_extension();

// Asks the operating system to let this process use it. Returns 0, or the errno of a refusal.
int request_extension();

// Null if there is none. A quantized format's kernel gives the bits of `tile`, and bfloat16's does not.
PanelKernel find_extension_kernel(Format format);

// Random weights in one format and random inputs, on which the extension is compared with the vector kernels.
class ExtensionTrial {
 public:
  static constexpr int kMaxTokens = 128;

  explicit ExtensionTrial(Format format);

  // Multiplies the first `tokens` inputs, and returns the seconds that it took.
  double run(int tokens, bool use_extension);
  // The last run's, a token after another.
  std::vector<float> outputs() const;

 private:
  Pool pool_{1};
  Matrix weights_;
  Buffer x_, out_;
};

#else

inline PanelKernel find_extension_kernel(Format) { return nullptr; }

#endif

}  // namespace TOKENMILL
