// For instruction sets whose shuffles are too narrow to hold a codebook.
template <int kEntries>
inline U32 look_up_pairs(const uint16_t* table, U32 indices) {
  using Pairs = uint16_t __attribute__((vector_size(sizeof(U32))));
  Pairs wanted = Pairs(indices & (kEntries - 1) * 0x10001), found;
  for (int index = 0; index < 2 * kLanes; index++) found[index] = table[wanted[index]];
  return U32(found);
}
