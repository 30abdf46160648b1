// A scalar model of the AMX instructions, for x86-64 processors that lack them. Such an instruction raises SIGILL,
// and the handler here decodes it and carries it out. So the tests run the very machine code that is shipped.
//
// Where Intel's manual has an instruction fault, the model notes why and skips it.
#include <signal.h>
#include <ucontext.h>

#include <atomic>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace {

constexpr int kTiles = 8, kMaxRows = 16, kMaxRowBytes = 64;

struct Tile {
  int rows, row_bytes;
  uint8_t data[kMaxRows][kMaxRowBytes];

  template <class Element>
  Element get(int row, int index) const {
    Element value;
    std::memcpy(&value, &data[row][index * sizeof value], sizeof value);
    return value;
  }
  template <class Element>
  void set(int row, int index, Element value) {
    std::memcpy(&data[row][index * sizeof value], &value, sizeof value);
  }
};

// Each thread has its own. A tile with no rows is not configured.
thread_local Tile tiles[kTiles];

// Ways to be wrong on purpose.
enum Defect { kNone, kUnsignedWeights, kLastRowLost };

std::atomic<int> defect;
std::atomic<long> products;
std::atomic<const char*> first_fault;
struct sigaction previous;

bool check(bool holds, const char* fault) {
  const char* none = nullptr;
  if (!holds) first_fault.compare_exchange_strong(none, fault);
  return holds;
}

void release() { std::memset(tiles, 0, sizeof tiles); }

void configure(const uint8_t* config) {
  release();
  if (config[0] == 0 || !check(config[0] == 1, "ldtilecfg: no such palette")) return;
  check(config[1] == 0, "ldtilecfg: the first load would skip rows");
  for (int at = 2; at < 16; at++) check(config[at] == 0, "ldtilecfg: a reserved byte is set");
  for (int index = 0; index < 16; index++) {
    int row_bytes = config[16 + 2 * index] | config[17 + 2 * index] << 8, rows = config[48 + index];
    if (!rows && !row_bytes) continue;
    bool fits = index < kTiles && rows && rows <= kMaxRows && row_bytes && row_bytes <= kMaxRowBytes;
    if (!check(fits, "ldtilecfg: a tile has an impossible shape")) continue;
    tiles[index].rows = rows;
    tiles[index].row_bytes = row_bytes;
  }
}

bool is_usable(int index) {
  return check(index < kTiles && tiles[index].rows, "a tile is not configured") &&
         check(tiles[index].row_bytes % 4 == 0, "a tile's rows are not whole doublewords");
}

void move(int index, uint8_t* memory, int64_t stride, bool is_store) {
  if (!is_usable(index)) return;
  Tile& tile = tiles[index];
  for (int row = 0; row < tile.rows; row++, memory += stride)
    std::memcpy(is_store ? memory : tile.data[row], is_store ? tile.data[row] : memory, tile.row_bytes);
}

bool can_multiply(int c, int a, int b) {
  return is_usable(c) && is_usable(a) && is_usable(b) && check(c != a && c != b && a != b, "a tile is used twice") &&
         check(tiles[c].rows == tiles[a].rows && tiles[c].row_bytes == tiles[b].row_bytes &&
                   tiles[a].row_bytes == 4 * tiles[b].rows,
               "the tiles' shapes do not match");
}

int rows_computed(const Tile& c) { return c.rows - (defect == kLastRowLost && c.rows == kMaxRows); }

void dot_bytes(Tile& c, const Tile& a, const Tile& b, bool is_a_signed, bool is_b_signed) {
  if (defect == kUnsignedWeights) is_b_signed = false;
  auto extend = [](uint8_t byte, bool is_signed) -> int { return is_signed ? int8_t(byte) : byte; };
  for (int m = 0, rows = rows_computed(c); m < rows; m++)
    for (int n = 0; n < c.row_bytes / 4; n++) {
      uint32_t sum = c.get<uint32_t>(m, n);
      for (int k = 0; k < b.rows; k++)
        for (int i = 0; i < 4; i++)
          sum += extend(a.data[m][4 * k + i], is_a_signed) * extend(b.data[k][4 * n + i], is_b_signed);
      c.set(m, n, sum);
    }
}

float flush(float value) { return std::fabs(value) < 0x1p-126f ? std::copysign(0.f, value) : value; }

float widen(uint16_t bits) { return flush(std::bit_cast<float>(uint32_t(bits) << 16)); }

// Even and odd columns are summed apart, and only then added to the destination. Subnormals are zeros.
void dot_bfloats(Tile& c, const Tile& a, const Tile& b) {
  uint16_t kept = defect == kUnsignedWeights ? 0x7fff : 0xffff;
  for (int m = 0, rows = rows_computed(c); m < rows; m++)
    for (int n = 0; n < c.row_bytes / 4; n++) {
      float sums[2] = {};
      for (int k = 0; k < b.rows; k++)
        for (int i = 0; i < 2; i++) {
          float left = widen(a.get<uint16_t>(m, 2 * k + i)), right = widen(b.get<uint16_t>(k, 2 * n + i) & kept);
          sums[i] = flush(std::fma(left, right, sums[i]));
        }
      c.set(m, n, flush(flush(c.get<float>(m, n)) + flush(sums[0] + sums[1])));
    }
}

// An instruction with a three-byte VEX prefix.
struct Instruction {
  enum Prefix { kNoPrefix, k66, kF3, kF2 };

  int opcode, prefix, reg, rm, vvvv, length = 5;
  bool has_memory, has_sib = false;
  uint8_t* address = nullptr;  // Base plus displacement.
  int64_t scaled_index = 0;    // For a tile, the stride.
};

Instruction decode(const uint8_t* code, const greg_t* registers) {
  constexpr int kRegisters[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  auto extension = [&](int bit) { return code[1] >> bit & 1 ? 0 : 8; };
  int mod = code[4] >> 6, base = code[4] & 7;
  Instruction op{.opcode = code[3],
                 .prefix = code[2] & 3,
                 .reg = (code[4] >> 3 & 7) + extension(7),
                 .rm = base + extension(5),
                 .vvvv = ~code[2] >> 3 & 15,
                 .has_memory = mod != 3};
  if (!op.has_memory) return op;
  op.has_sib = base == 4;
  if (op.has_sib) {
    int sib = code[op.length++], index = (sib >> 3 & 7) + extension(6);
    if (index != 4) op.scaled_index = registers[kRegisters[index]] << (sib >> 6);
    base = sib & 7;
  }
  bool has_base = mod != 0 || base != 5;
  int32_t displacement = 0;
  if (mod == 1) {
    displacement = int8_t(code[op.length++]);
  } else if (mod == 2 || !has_base) {
    std::memcpy(&displacement, code + op.length, 4);
    op.length += 4;
  }
  greg_t origin = op.has_sib ? 0 : registers[REG_RIP] + op.length;
  if (has_base) origin = registers[kRegisters[base + extension(5)]];
  op.address = reinterpret_cast<uint8_t*>(origin + displacement);
  return op;
}

// Returns whether the instruction is one of AMX's.
bool execute(const Instruction& op) {
  using enum Instruction::Prefix;
  if (op.opcode == 0x49 && op.prefix == kNoPrefix) {
    op.has_memory ? configure(op.address + op.scaled_index) : release();
  } else if (op.opcode == 0x49 && op.prefix == kF2 && !op.has_memory) {
    if (is_usable(op.reg)) std::memset(tiles[op.reg].data, 0, sizeof(Tile::data));
  } else if (op.opcode == 0x4b && op.prefix != kNoPrefix && op.has_sib) {
    move(op.reg, op.address, op.scaled_index, op.prefix == kF3);
  } else if (op.opcode == 0x5e && !op.has_memory) {
    products++;
    // With no prefix it is tdpbuud, with 66 tdpbusd, with F3 tdpbsud, and with F2 tdpbssd.
    bool is_a_signed = op.prefix == kF3 || op.prefix == kF2, is_b_signed = op.prefix == k66 || op.prefix == kF2;
    if (can_multiply(op.reg, op.rm, op.vvvv))
      dot_bytes(tiles[op.reg], tiles[op.rm], tiles[op.vvvv], is_a_signed, is_b_signed);
  } else if (op.opcode == 0x5c && op.prefix == kF3 && !op.has_memory) {
    products++;
    if (can_multiply(op.reg, op.rm, op.vvvv)) dot_bfloats(tiles[op.reg], tiles[op.rm], tiles[op.vvvv]);
  } else {
    return false;
  }
  return true;
}

void on_illegal_instruction(int, siginfo_t*, void* context) {
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  auto* code = reinterpret_cast<const uint8_t*>(registers[REG_RIP]);
  // VEX, with the opcode map 0F38, and both W and L clear.
  if (code[0] == 0xc4 && (code[1] & 31) == 2 && !(code[2] & 0x84)) {
    Instruction op = decode(code, registers);
    if (execute(op)) {
      registers[REG_RIP] += op.length;
      return;
    }
  }
  // It is raised again, for whoever handled it before.
  sigaction(SIGILL, &previous, nullptr);
}

}  // namespace

extern "C" {

void amx_start() {
  defect = kNone;
  products = 0;
  first_fault = nullptr;
  struct sigaction action = {};
  action.sa_sigaction = on_illegal_instruction;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, &previous);
}

// Returns the first fault, or null.
const char* amx_stop() {
  sigaction(SIGILL, &previous, nullptr);
  for (const Tile& tile : tiles) check(!tile.rows, "the tiles were not released");
  release();
  return first_fault;
}

void amx_set_defect(int which) { defect = which; }

long amx_products() { return products; }

// For testing the model: configures the tiles, and multiplies the second by the third into the first.
void amx_multiply_once(const uint8_t* config) {
  asm volatile("ldtilecfg (%0)\n\ttdpbssd %%tmm2, %%tmm1, %%tmm0\n\ttilerelease" ::"r"(config) : "memory");
}
}
