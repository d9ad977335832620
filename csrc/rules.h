// The numbers that the core shares with `sapwood._rules`, where each of them is explained.
//
// A test reads this file and compares the names and numbers with Python's. No code
// may depend on their order.
#pragma once

#include <cstdint>

namespace sapwood {

// Python also has a role for transient attributes, but leaves those out of every layout.
enum class Role : uint8_t {
  kTracedField = 0,
  kStaticField = 1,
  kStatic = 2,
  kDynamic = 3,
  kByValue = 4,
  kByValueOrInt = 5,
};

enum class TypeCategory : uint8_t {
  kUncacheable = 0,
  kArray = 1,
  kNumpyScalar = 2,
  kNode = 3,
  kStaticByIdentity = 4,
  kStaticByValue = 5,
};

enum Holds : unsigned { kTraced = 1, kUnregistered = 2, kInt = 4, kOther = 8, kSuspect = 16 };

inline bool is_keyed_by_type(TypeCategory category) {
  return category == TypeCategory::kStaticByIdentity || category == TypeCategory::kStaticByValue;
}

inline bool is_split_by_value(Role role) {
  return role == Role::kByValue || role == Role::kByValueOrInt;
}

inline bool looks_at_value(Role role) { return role == Role::kDynamic || is_split_by_value(role); }

}  // namespace sapwood
