// For instruction sets whose shuffles are too narrow to hold a codebook.
template <int kEntries, int kCount>
inline void look_up_pairs(const uint16_t* table, U32 (&pairs)[kCount]) {
  using Pairs = uint16_t __attribute__((vector_size(sizeof(U32))));
  for (U32& each : pairs) {
    Pairs wanted = Pairs(each & (kEntries - 1) * 0x10001), found;
    for (int at = 0; at < 2 * kLanes; at++) found[at] = table[wanted[at]];
    each = U32(found);
  }
}
