// Times collectives at the transport layer beside Open MPI's, in the same processes and on the same
// buffers. Run it with mpiexec. It prints a line of JSON for each collective and size.

#include <mpi.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

#include "shardwise/transport/communicator.h"

namespace {

using namespace shardwise;
using shm::kKiB;
using shm::kMiB;

constexpr std::size_t kLargest = 64 * kMiB;
constexpr int kRounds = 21;
constexpr double kBatchSeconds = 0.01;
constexpr kernels::Reduction kSum{kernels::DType::kFloat32};

// `input` and `output` are as long as the larger side of a call, and cut into a part for each rank.
struct Buffers {
  Buffers(std::byte* memory, std::size_t bytes, int ranks)
      : input(memory, bytes), output(memory + kLargest, bytes) {
    for (int rank = 0; rank < ranks; ++rank) {
      inputs.emplace_back(input.subspan(rank * bytes / ranks, bytes / ranks));
      outputs.push_back(output.subspan(rank * bytes / ranks, bytes / ranks));
    }
  }

  int whole_count() const { return static_cast<int>(input.size() / sizeof(float)); }
  int part_count() const { return static_cast<int>(inputs[0].size() / sizeof(float)); }

  shm::Output input;
  shm::Output output;
  std::vector<shm::Input> inputs;
  std::vector<shm::Output> outputs;
};

struct Collective {
  const char* name;
  void (*ours)(transport::Communicator&, const Buffers&);
  void (*theirs)(const Buffers&);
};

constexpr auto kCollectives = std::to_array<Collective>({
    {"all_reduce", [](auto& group, const Buffers& b) { group.all_reduce(b.input, kSum); },
     [](const Buffers& b) {
       MPI_Allreduce(MPI_IN_PLACE, b.input.data(), b.whole_count(), MPI_FLOAT, MPI_SUM,
                     MPI_COMM_WORLD);
     }},
    {"all_gather",
     [](auto& group, const Buffers& b) { group.all_gather(b.outputs, b.inputs[0], kSum.dtype); },
     [](const Buffers& b) {
       MPI_Allgather(b.input.data(), b.part_count(), MPI_FLOAT, b.output.data(), b.part_count(),
                     MPI_FLOAT, MPI_COMM_WORLD);
     }},
    {"reduce_scatter",
     [](auto& group, const Buffers& b) { group.reduce_scatter(b.outputs[0], b.inputs, kSum); },
     [](const Buffers& b) {
       MPI_Reduce_scatter_block(b.input.data(), b.output.data(), b.part_count(), MPI_FLOAT, MPI_SUM,
                                MPI_COMM_WORLD);
     }},
    {"all_to_all",
     [](auto& group, const Buffers& b) { group.all_to_all(b.outputs, b.inputs, kSum.dtype); },
     [](const Buffers& b) {
       MPI_Alltoall(b.input.data(), b.part_count(), MPI_FLOAT, b.output.data(), b.part_count(),
                    MPI_FLOAT, MPI_COMM_WORLD);
     }},
});

struct Contender {
  const char* name;
  const Buffers& buffers;
  std::function<void()> call;
  std::vector<double> seconds{};
};

// A checksum of all that one call leaves behind. It ends with zeros, which stay finite when summed.
double try_out(const Contender& contender, int rank) {
  const auto floats = [](shm::Output bytes) {
    return std::span(reinterpret_cast<float*>(bytes.data()), bytes.size() / sizeof(float));
  };
  const auto input = floats(contender.buffers.input);
  const auto output = floats(contender.buffers.output);
  for (std::size_t i = 0; i < input.size(); ++i) input[i] = static_cast<float>((i + rank) % 251);
  std::ranges::fill(output, 0.0F);
  contender.call();
  double checksum = 0;
  for (std::size_t i = 0; i < input.size(); ++i) {
    checksum += static_cast<double>(i % 241) * (input[i] + (2 * output[i]));
  }
  std::ranges::fill(input, 0.0F);
  return checksum;
}

// The slower rank's mean. One call comes first, to put the caches in this contender's state.
double seconds_a_call(const Contender& contender, int calls) {
  contender.call();
  MPI_Barrier(MPI_COMM_WORLD);
  const double start = MPI_Wtime();
  for (int call = 0; call < calls; ++call) contender.call();
  double seconds = (MPI_Wtime() - start) / calls;
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return seconds;
}

void race(std::vector<Contender>& contenders, int rank) {
  const double expected = try_out(contenders.front(), rank);
  std::vector<int> calls;
  for (const Contender& contender : contenders) {
    if (try_out(contender, rank) != expected) throw std::runtime_error("the results differ");
    calls.push_back(std::max(2, static_cast<int>(kBatchSeconds / seconds_a_call(contender, 3))));
  }
  for (int round = 0; round < kRounds; ++round) {
    for (std::size_t turn = 0; turn < contenders.size(); ++turn) {
      const std::size_t next = (round + turn) % contenders.size();
      contenders[next].seconds.push_back(seconds_a_call(contenders[next], calls[next]));
    }
  }
}

void print(const char* collective, std::size_t bytes, const std::vector<Contender>& contenders) {
  std::printf(R"({"collective": "%s", "bytes": %zu)", collective, bytes);
  for (const Contender& contender : contenders) {
    std::printf(R"(, "%s": [)", contender.name);
    for (int round = 0; round < kRounds; ++round) {
      std::printf("%s%g", round == 0 ? "" : ", ", contender.seconds[round]);
    }
    std::printf("]");
  }
  std::printf("}\n");
}

void run(int rank, int ranks) {
  shm::Membership members{rank, std::vector<int>(ranks)};
  std::iota(members.job_ranks.begin(), members.job_ranks.end(), 0);
  transport::Communicator group(members, [](std::string invitation) {
    int length = static_cast<int>(invitation.size());
    MPI_Bcast(&length, 1, MPI_INT, 0, MPI_COMM_WORLD);
    invitation.resize(length);
    MPI_Bcast(invitation.data(), length, MPI_CHAR, 0, MPI_COMM_WORLD);
    return invitation;
  });
  const std::unique_ptr<void, void (*)(void*)> own(std::aligned_alloc(shm::kPage, 2 * kLargest),
                                                   std::free);
  const auto shared = group.allocate(2 * kLargest * ranks);

  for (const Collective& collective : kCollectives) {
    for (std::size_t bytes = kKiB; bytes <= kLargest; bytes *= 2) {
      const Buffers plain(static_cast<std::byte*>(own.get()), bytes, ranks);
      const Buffers symmetric(shared->data() + (2 * kLargest * rank), bytes, ranks);
      std::vector<Contender> contenders{
          {"mpi", plain, [&] { collective.theirs(plain); }},
          {"ours", plain, [&] { collective.ours(group, plain); }},
          {"symmetric", symmetric, [&] { collective.ours(group, symmetric); }}};
      race(contenders, rank);
      if (rank == 0) print(collective.name, bytes, contenders);
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  try {
    run(rank, ranks);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
}
