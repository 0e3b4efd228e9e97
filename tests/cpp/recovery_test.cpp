// The journal and the ledger, under a kill at every instruction.

#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <csignal>
#include <functional>
#include <numeric>
#include <random>
#include <ranges>
#include <set>
#include <thread>

#include <gtest/gtest.h>

#include "shardwise/kernels/adamw.h"
#include "shardwise/plan/stragglers.h"
#include "shardwise/recovery/journal.h"
#include "shardwise/recovery/ledger.h"

namespace shardwise::recovery {
namespace {

constexpr int kJobRanks = 2;
constexpr std::uint64_t kJobSteps = 2;
constexpr std::size_t kSmallPiece = 64;
constexpr std::size_t kWords = 11;  // These make one whole piece and part of another.

// The contents of the files that a launcher holds.
using Image = std::vector<std::string>;

class HeldFiles {
 public:
  explicit HeldFiles(const Image& image = Image(std::size_t{2} * kJobRanks)) {
    for (const std::string& contents : image) {
      const int file = files_.emplace_back(memfd_create("test", MFD_CLOEXEC)).get();
      EXPECT_EQ(shm::write_at(file, 0, std::as_bytes(std::span(contents))), std::ssize(contents));
      (arenas.size() < kJobRanks ? arenas : ledgers).push_back(file);
    }
  }

  // This runs after every instruction, so it allocates nothing while the sizes stay.
  void read_into(Image& image) const {
    image.resize(files_.size());
    for (std::size_t i = 0; i < files_.size(); ++i) {
      image[i].resize(lseek(files_[i].get(), 0, SEEK_END));
      const shm::Output bytes = std::as_writable_bytes(std::span(image[i]));
      EXPECT_EQ(shm::read_at(files_[i].get(), 0, bytes), std::ssize(bytes));
    }
  }

  Image image() const {
    Image image;
    read_into(image);
    return image;
  }

  std::vector<int> arenas;
  std::vector<int> ledgers;

 private:
  std::vector<shm::File> files_;
};

// A rank with a weight that is updated as AdamW's are, and one that is updated as Muon's. No
// change gives the same result if it is made twice or by half.
class ToyRank {
 public:
  ToyRank(const HeldFiles& files, int rank, bool is_inherited)
      : arena_(files.arenas, rank, is_inherited),
        memory_(arena_.allocate(3 * kWords * sizeof(std::uint64_t))),
        words_(memory_->as<std::uint64_t>(), 3 * kWords),
        journal_(arena_, std::array{bytes(kState), bytes(kWeight), bytes(kLogged)}, 1, kSmallPiece),
        ledger_(files.ledgers[rank]) {
    if (is_inherited) return;
    std::iota(words_.begin(), words_.end(), 100 * rank);
    for (const auto& piece : journal_.pieces()) journal_.seal(piece);
    record(0, /*is_updated=*/true);
  }

  // Records grow and shrink, so that they move about in the ledger.
  void record(std::uint64_t step, bool is_updated) {
    const std::uint64_t number = (2 * step) + (is_updated ? 1 : 0);
    ledger_.append(std::string(1 + (number * 7 % 5), static_cast<char>(number)));
  }
  std::uint64_t newest_record() const { return ledger_.newest().value().front(); }

  std::uint64_t sum_of_weights() const {
    return std::accumulate(words_.begin() + kWords, words_.end(), std::uint64_t{0});
  }

  void update_state(std::uint64_t step, std::uint64_t gradient) {
    journal_.begin(step);
    change(kState, [&](std::size_t i) { return (3 * part(kState)[i]) + gradient + i; });
    std::array<std::uint64_t, kWords> direction{};
    for (std::size_t i = 0; i < kWords; ++i) direction[i] = gradient * i;
    journal_.redo_log().write(0, std::as_bytes(std::span(direction)));
    record(step, /*is_updated=*/false);
  }

  void update_weights(std::uint64_t step) {
    journal_.begin(step);
    change(kWeight, [&](std::size_t i) { return (5 * part(kWeight)[i]) + part(kState)[i]; });
    std::array<std::uint64_t, kWords> direction{};
    journal_.redo_log().read(0, std::as_writable_bytes(std::span(direction)));
    change(kLogged, [&](std::size_t i) { return (7 * part(kLogged)[i]) + direction[i]; });
    journal_.redo_log().clear();
    record(step, /*is_updated=*/true);
  }

  bool is_intact() const {
    return std::ranges::all_of(journal_.pieces(),
                               [&](const auto& piece) { return journal_.is_intact(piece); });
  }

  std::span<std::uint64_t> words() const { return words_; }

 private:
  enum Part : std::uint8_t { kState, kWeight, kLogged };

  std::span<std::uint64_t> part(Part which) const { return words_.subspan(which * kWords, kWords); }
  shm::Output bytes(Part which) const { return std::as_writable_bytes(part(which)); }

  void change(Part which, const std::function<std::uint64_t(std::size_t)>& next) {
    for (const auto& piece : journal_.pieces_of(bytes(which))) {
      const std::size_t first = piece.offset / sizeof(std::uint64_t);
      const std::size_t end = first + (piece.bytes.size() / sizeof(std::uint64_t));
      journal_.update(0, piece, [&] {
        for (std::size_t i = first; i < end; ++i) part(which)[i] = next(i);
      });
    }
  }

  Arena arena_;
  std::shared_ptr<shm::Segment> memory_;
  std::span<std::uint64_t> words_;
  Journal journal_;
  Ledger ledger_;
};

// One thread plays all ranks in turn, so that one is always as far ahead as it can be.
class ToyJob {
 public:
  // This takes over from whatever the files have, as a launcher and its new ranks do.
  explicit ToyJob(const HeldFiles& files) : is_inherited(Ledger::agree(files.ledgers)) {
    for (const int file : is_inherited ? std::vector<int>() : files.ledgers) {
      shm::checked(ftruncate(file, 0), "clear a ledger");
    }
    for (int rank = 0; rank < kJobRanks; ++rank) {
      ranks.push_back(std::make_unique<ToyRank>(files, rank, is_inherited));
    }
  }

  void train_until(std::uint64_t last_step) {
    const std::uint64_t record = ranks.front()->newest_record();
    if (record % 2 == 0) {
      for (const auto& rank : ranks) rank->update_weights(record / 2);
    }
    for (std::uint64_t step = (record / 2) + 1; step <= last_step; ++step) {
      std::uint64_t gradient = step;
      for (const auto& rank : ranks) gradient += rank->sum_of_weights();
      for (const auto& rank : ranks) rank->update_state(step, gradient);
      for (const auto& rank : ranks | std::views::reverse) rank->update_weights(step);
    }
  }

  bool is_intact() const { return std::ranges::all_of(ranks, &ToyRank::is_intact); }

  std::vector<std::uint64_t> state() const {
    std::vector<std::uint64_t> all;
    for (const auto& rank : ranks)
      all.insert(all.end(), rank->words().begin(), rank->words().end());
    return all;
  }

  bool is_inherited;
  std::vector<std::unique_ptr<ToyRank>> ranks;
};

// Runs `work` in a child, one instruction at a time. Returns all that a kill could leave behind.
std::set<Image> images_during(const HeldFiles& files, const std::function<void()>& work) {
  const pid_t child = fork();
  if (child == 0) {
    if (ptrace(PTRACE_TRACEME, 0, nullptr, nullptr) != 0 || std::raise(SIGSTOP) != 0) _exit(1);
    work();
    kill(getpid(), SIGKILL);
  }
  std::set<Image> images;
  Image now;
  Image before;
  int status = 0;
  while (waitpid(child, &status, 0) == child && WIFSTOPPED(status)) {
    files.read_into(now);
    if (now != before) images.insert(now);
    std::swap(now, before);
    ptrace(PTRACE_SINGLESTEP, child, nullptr, nullptr);
  }
  EXPECT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
  return images;
}

std::vector<std::uint64_t> unbroken_state() {
  const HeldFiles files;
  ToyJob job(files);
  job.train_until(kJobSteps + 1);
  return job.state();
}

void expect_all_recover(const std::set<Image>& images) {
  const std::vector<std::uint64_t> expected = unbroken_state();
  for (const Image& image : images) {
    const HeldFiles files(image);
    ToyJob job(files);
    ASSERT_TRUE(job.is_inherited && job.is_intact());
    job.train_until(kJobSteps + 1);
    ASSERT_EQ(job.state(), expected);
    ASSERT_TRUE(job.is_intact());
  }
}

std::set<Image> images_of_a_step() {
  const HeldFiles files;
  ToyJob job(files);
  job.train_until(kJobSteps - 1);
  return images_during(files, [&] { job.train_until(kJobSteps); });
}

TEST(Recovery, AKillAtAnyInstructionChangesNoBit) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "it has one thread, and would take minutes to step through the sanitizer";
#endif
  const std::set<Image> images = images_of_a_step();
  EXPECT_GT(images.size(), 100);
  expect_all_recover(images);

  // A successor may be killed too, while it takes over and finishes the step.
  std::vector<Image> some;
  std::ranges::sample(images, std::back_inserter(some), 2, std::mt19937(1));
  for (const Image& image : some) {
    const HeldFiles files(image);
    expect_all_recover(images_during(files, [&] { ToyJob(files).train_until(kJobSteps); }));
  }
}

TEST(Recovery, AStrayWriteShowsEvenAfterAnUpdate) {
  const HeldFiles files;
  for (std::size_t word = 0; word < 3 * kWords; ++word) {
    const HeldFiles copy(files.image());
    ToyJob job(copy);
    job.ranks.back()->words()[word] ^= std::uint64_t{1} << word;
    EXPECT_FALSE(job.is_intact());
    job.train_until(kJobSteps);
    EXPECT_FALSE(ToyJob(copy).is_intact());
  }
}

TEST(Recovery, RanksWithNoCommonRecordStartOver) {
  const HeldFiles files;
  EXPECT_FALSE(Ledger::agree(files.ledgers));
  Ledger(files.ledgers.front()).append("alone");
  EXPECT_FALSE(Ledger::agree(files.ledgers));
}

TEST(Recovery, ALedgerDoesNotGrow) {
  const HeldFiles files;
  Ledger ledger(files.ledgers.front());
  std::mt19937 random(2);
  for (int i = 0; i < 1000; ++i) {
    const std::string record(random() % 1000, static_cast<char>(i));
    ledger.append(record);
    ASSERT_EQ(Ledger(files.ledgers.front()).newest(), record);
  }
  EXPECT_LT(files.image()[kJobRanks].size(), 3100);
}

TEST(Recovery, TheRedoLogTakesMemoryOnlyWhileItIsInUse) {
  const HeldFiles files;
  Arena arena(files.arenas, 0, /*is_inherited=*/false);
  arena.reserve(3 * shm::kPage);
  RedoLog log(arena, 100 * shm::kMiB);
  const auto bytes_taken = [&] {
    struct stat facts{};
    fstat(files.arenas.front(), &facts);
    return static_cast<std::size_t>(facts.st_blocks) * 512;
  };
  std::vector<std::byte> written((3 * shm::kMiB) + 5);
  std::vector<std::byte> read(written.size());
  for (const std::byte step : {std::byte{1}, std::byte{2}}) {
    std::ranges::fill(written, step);
    log.write(written.size(), written);
    log.write(0, written);
    for (const std::size_t offset : {std::size_t{0}, written.size()}) {
      log.read(offset, read);
      EXPECT_TRUE(read == written);
    }
    EXPECT_LE(bytes_taken(), (2 * written.size()) + shm::kHugePage);
    log.clear();
    log.read(0, read);
    EXPECT_EQ(std::ranges::count(read, std::byte{}), std::ssize(read));
    EXPECT_LE(bytes_taken(), shm::kHugePage);  // Some systems make every page huge.
  }
  EXPECT_THROW(log.write(99 * shm::kMiB, written), std::exception);
}

TEST(Recovery, WritersChangeTheirPiecesAtOnce) {
  constexpr int kWriters = 4;
  const HeldFiles files;
  Arena arena(files.arenas, 0, /*is_inherited=*/false);
  const shm::Output region{arena.allocate(shm::kMiB)->data(), shm::kMiB - 5};
  Journal journal(arena, std::array{region}, kWriters);
  for (const auto& piece : journal.pieces()) journal.seal(piece);
  journal.begin(1);
  for (int round = 0; round < 2; ++round) {
    std::vector<std::jthread> threads;
    threads.reserve(kWriters);
    for (int writer = 0; writer < kWriters; ++writer) {
      threads.emplace_back([&, writer] {
        for (const auto& piece : journal.pieces()) {
          if (std::cmp_not_equal(piece.index % kWriters, writer)) continue;
          journal.update(writer, piece, [&] { piece.bytes.back() ^= std::byte{1}; });
        }
      });
    }
  }
  EXPECT_EQ(std::ranges::count(region, std::byte{1}), std::ssize(journal.pieces()));
  EXPECT_EQ(journal.latest_step(), 1);
  EXPECT_THROW(journal.pieces_of(region.first(100)), std::invalid_argument);
}

TEST(Recovery, AdamWInPartsHasTheSameBits) {
  constexpr std::size_t kCount = 77;
  std::mt19937 random(3);
  std::array<std::vector<float>, 4> whole;
  for (std::vector<float>& values : whole) {
    values.resize(kCount);
    std::ranges::generate(values, [&] { return std::uniform_real_distribution<float>()(random); });
  }
  auto parts = whole;
  const kernels::AdamWFactors factors(1e-2, 0.9, 0.99, 1e-8, 0.1, 3);
  kernels::adamw(whole[0].data(), whole[1].data(), whole[2].data(), whole[3].data(), kCount,
                 factors);
  for (const auto& [start, count] : {std::pair{0, 5}, {5, kCount - 5}}) {
    const auto at = [&, start = start](int which) { return parts[which].data() + start; };
    kernels::adamw_mean(at(1), at(3), count, factors);
    kernels::adamw_mean_square(at(2), at(3), count, factors);
    kernels::adamw_weight(at(0), at(1), at(2), count, factors);
  }
  EXPECT_EQ(parts, whole);
}

TEST(Stragglers, OnlyASteadyDelayForTheSameWorkCounts) {
  const auto named = [](const std::function<double(int)>& seconds, double tokens) {
    plan::StragglerDetector detector;
    for (int step = 0; step < 50; ++step) {
      const auto found = detector.observe({1, 1.02, seconds(step)}, {100, 100, tokens});
      if (found) return found->rank;
    }
    return -1;
  };
  EXPECT_EQ(named([](int) { return 1.3; }, 100), 2);
  EXPECT_EQ(named([](int step) { return step % 5 == 0 ? 1 : 1.5; }, 100), 2);
  EXPECT_EQ(named([](int) { return 1.1; }, 100), -1);
  EXPECT_EQ(named([](int) { return 2.0; }, 200), -1);
  EXPECT_EQ(named([](int step) { return step % 5 == 0 ? 9 : 1; }, 100), -1);
}

}  // namespace
}  // namespace shardwise::recovery
