#include "shardwise/plan/packing.h"

#include <algorithm>
#include <numeric>
#include <random>

#include <gtest/gtest.h>

namespace shardwise::packing {
namespace {

// Ids from `first` on, with labels after a prompt of at least one.
Row record(Token first, int prompt, int reply) {
  Row tokens(prompt + reply);
  std::iota(tokens.begin(), tokens.end(), first);
  tokens.front() |= kDocumentStart;
  for (Token& token : std::span(tokens).last(reply)) token |= kLabelled;
  return tokens;
}

std::vector<Row> documents_in(const std::vector<Row>& rows) {
  std::vector<Row> documents;
  for (const Row& row : rows) {
    for (const Token token : row) {
      if ((token & kDocumentStart) != 0) documents.emplace_back();
      if (token != kPadding) documents.back().push_back(token);
    }
  }
  return documents;
}

TEST(Packer, TextRunsOnAndOpensEachRow) {
  Packer packer(3);
  EXPECT_TRUE(packer.add_text(record(1, 1, 1)).empty());
  const Row first{1U | kDocumentStart, 2U | kLabelled, 7U | kDocumentStart};
  EXPECT_EQ(packer.add_text(record(7, 1, 2)), std::vector<Row>{first});
  const Row second{8U | kDocumentStart, 9U | kLabelled, kPadding};
  EXPECT_EQ(packer.finish(), std::vector<Row>{second});
  EXPECT_TRUE(packer.finish().empty());
}

TEST(Packer, ALongRecordGetsARowOfItsOwn) {
  Packer packer(4);
  EXPECT_TRUE(packer.add_whole(record(20, 3, 1)).empty());
  EXPECT_EQ(packer.add_whole(record(0, 4, 1)), std::vector<Row>{record(0, 4, 1)});
  EXPECT_TRUE(packer.add_whole(record(0, 9, 0)).empty());
  EXPECT_EQ(packer.finish(), std::vector<Row>{record(20, 3, 1)});
}

TEST(Packer, RecordsThatFitStayWholeInWellFilledRows) {
  for (const int length : {2, 7, 100}) {
    std::mt19937 random(length);
    const auto up_to = [&](int most) { return std::uniform_int_distribution(1, most)(random); };
    Packer packer(length);
    std::vector<Row> records;
    std::vector<Row> rows;
    std::size_t tokens = 0;
    for (int index = 0; index < 3000; ++index) {
      records.push_back(record(index * length, up_to(length / 2), up_to(length / 2)));
      tokens += records.back().size();
      std::ranges::move(packer.add_whole(records.back()), std::back_inserter(rows));
    }
    const std::vector<Row> rest = packer.finish();
    EXPECT_LE(rest.size(), 64);
    std::ranges::copy(rest, std::back_inserter(rows));

    for (const Row& row : rows) ASSERT_EQ(row.size(), length);
    std::vector<Row> documents = documents_in(rows);
    std::ranges::sort(documents);
    EXPECT_EQ(documents, records);
    EXPECT_GT(tokens, rows.size() * length * 85 / 100);
  }
}

}  // namespace
}  // namespace shardwise::packing
