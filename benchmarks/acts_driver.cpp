// Calls ACTS's clusterer once per module, and sums each cluster's size, charge and centroid.
#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <vector>

struct Cell { int x, y, charge; };
struct Cluster { int64_t size = 0, charge = 0, x = 0, y = 0; };

// Without `inline` a shared library calls these through its symbol table, which slows ACTS threefold.
inline int getCellRow(const Cell& cell) { return cell.x; }
inline int getCellColumn(const Cell& cell) { return cell.y; }
inline void clusterAddCell(Cluster& cluster, const Cell& cell) {
  cluster.size += 1;
  cluster.charge += cell.charge;
  cluster.x += int64_t(cell.charge) * cell.x;
  cluster.y += int64_t(cell.charge) * cell.y;
}

#include <Acts/Clusterization/Clusterization.hpp>

// Returns the number of clusters. `checksum` keeps the compiler from dropping the sums.
extern "C" int64_t cluster(int64_t count, const uint32_t* event, const uint16_t* module, const uint16_t* x,
                           const uint16_t* y, const uint16_t* charge, int64_t* checksum) {
  Acts::Ccl::ClusteringData data;
  std::vector<Cell> cells;
  std::vector<Cluster> clusters;
  int64_t found = 0;
  for (int64_t start = 0, i = 0; start < count; start = i) {
    cells.clear();
    clusters.clear();
    for (; i < count && event[i] == event[start] && module[i] == module[start]; i++)
      cells.push_back({x[i], y[i], charge[i]});
    Acts::Ccl::createClusters<std::vector<Cell>, std::vector<Cluster>, 2>(data, cells, clusters);
    found += clusters.size();
    for (const Cluster& each : clusters) *checksum += each.size + each.charge + each.x + each.y;
  }
  return found;
}
