// What the generated field calls, beside the target's math functions. An integer is held in a `real`.

// Maximum and minimum that propagate NaN, as in PyTorch.
INLINE real larger(real a, real b) { return a != a || a > b ? a : b; }
INLINE real smaller(real a, real b) { return a != a || a < b ? a : b; }

INLINE real not_a_number() { return number(0 * infinite()); }

// An integer, or NaN if it may have been rounded.
INLINE real exact(real x) { return fabs(x) < 2 / EPSILON ? x : not_a_number(); }

// Tables stay in global memory. Each has entries in `layouts`: its offset in `data`, and then its sizes.
struct Tables {
  const scalar* data;
  const long long* layouts;
};

INLINE Tables tables_of(const Arguments& a) { return {a.data, a.own_places + 2 * OWN_USED}; }

// Go one dimension further into a table. An index that is out of range sets `offset` to that of the first entry.
INLINE void descend(whole& offset, mask& is_valid, real index, int size, bool wraps) {
  if (wraps) index = index < 0 ? index + scalar(size) : index;
  is_valid = is_valid && index >= 0 && index < scalar(size);
  offset = offset * size + to_whole(is_valid ? index : number(0));
}

// A table's entry, or NaN if an index is out of range. Negative indices count from the end if it `wraps`.
template <class... Real> INLINE real fetch(Tables tables, int table, bool wraps, Real... indices) {
  const long long* layout = tables.layouts + table;
  whole offset = {};
  mask is_valid = number(0) == 0;
  int dim = 0;
  (descend(offset, is_valid, indices, int(layout[++dim]), wraps), ...);
  return is_valid ? gather(tables.data + layout[0], offset) : not_a_number();
}

// How many entries along a sorted table's last dimension lie below `x`, or also at it if `right`.
template <class... Real> INLINE real search(Tables tables, int table, bool right, real x, Real... indices) {
  const long long* layout = tables.layouts + table;
  whole offset = {};
  mask is_valid = number(0) == 0;
  int dim = 0;
  (descend(offset, is_valid, indices, int(layout[++dim]), false), ...);
  const int size = int(layout[dim + 1]);
  const auto is_below = [&](real position) {
    const real entry = gather(tables.data + layout[0], offset * size + to_whole(position));
    return right ? !(entry > x) : !(entry >= x);
  };
  real first = number(0);
  for (int left = size; left > 1; left -= left / 2) {
    first = is_below(first + scalar(left / 2 - 1)) ? first + scalar(left / 2) : first;
  }
  return first + number(is_below(first));
}
