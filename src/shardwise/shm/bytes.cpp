#include "shardwise/shm/bytes.h"

#include <array>
#include <iomanip>
#include <sstream>

namespace shardwise::shm {

std::string describe_bytes(std::size_t bytes) {
  static constexpr auto kUnits = std::to_array({"bytes", "KiB", "MiB", "GiB", "TiB"});
  auto amount = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; amount >= kKiB && unit + 1 < kUnits.size(); ++unit) amount /= kKiB;
  std::ostringstream text;
  text << std::fixed << std::setprecision(unit == 0 ? 0 : 1) << amount << " " << kUnits[unit];
  return text.str();
}

}  // namespace shardwise::shm
