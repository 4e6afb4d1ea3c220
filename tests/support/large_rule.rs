//! Rules too large to be unrolled for every score, which the suite checks and the scoreboard times.

#![allow(dead_code)] // each program that includes this file needs a part of it

use burn::tensor::{Int, Tensor, TensorData};
use burn_flash_attention::{
    Attention, Mask, Score, lookup,
    rule::{FloatExpr, Lookup, Position},
    select,
};

pub const CHANNELS: i32 = 8;
pub const BUCKETS: i32 = 11;
pub const PERCEPTRON_WIDTH: i32 = 32;
pub const CHAIN_LINKS: usize = 100;
/// Each takes five operations.
pub const LIMIT_LINKS: i32 = 204;
pub const WAVES: i32 = 24;
pub const HASH_ROUNDS: i32 = 80;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum LargeRule {
    /// A second dot product, of two learned tensors by query and by key.
    Dot,
    /// Three learned tables, indexed through two int tensors by pair.
    Graphormer,
    /// Six learned tensors by pair, chosen by head.
    ByHead,
    /// A learned perceptron of the distance.
    Perceptron,
    /// A long chain of functions of the score.
    Chain,
    /// As many operations as a rule may have, in a chain with a learned weight in every link.
    Limit,
    /// Exact sines of the pair, which are so large that a round takes a single score.
    Waves,
    /// A mask that hashes the pair.
    Hash,
}

/// What Graphormer's int tensor number `which` holds for a pair.
pub fn bucket(which: i32, q: i32, kv: i32) -> i32 {
    (q * (3 + which) + kv * kv) % BUCKETS
}

impl LargeRule {
    pub const ALL: [Self; 8] = [
        Self::Dot,
        Self::Graphormer,
        Self::ByHead,
        Self::Perceptron,
        Self::Chain,
        Self::Limit,
        Self::Waves,
        Self::Hash,
    ];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// Roughly.
    pub fn operations(self) -> usize {
        match self {
            Self::Dot | Self::Graphormer | Self::ByHead => 40,
            Self::Waves => 200,
            Self::Perceptron | Self::Chain | Self::Hash => 320,
            Self::Limit => 1024,
        }
    }

    /// For sequences of `length`.
    pub fn learned_shapes(self, heads: usize, length: usize) -> Vec<[usize; 3]> {
        let [channels, buckets, width] = [CHANNELS, BUCKETS, PERCEPTRON_WIDTH].map(|size| size as usize);
        match self {
            Self::Dot => vec![[heads, length, channels], [1, length, channels]],
            Self::Graphormer => vec![[1, buckets, heads]; 3],
            Self::ByHead => vec![[1, length, length]; 6],
            Self::Perceptron => vec![[1, 1, width], [1, 1, width], [1, heads, width]],
            Self::Limit => vec![[1, 1, LIMIT_LINKS as usize]],
            Self::Waves => vec![[1, 1, length]],
            Self::Chain | Self::Hash => Vec::new(),
        }
    }

    pub fn attention(self, learned: Vec<Tensor<3>>, length: usize) -> Attention {
        let buckets = learned.iter().filter(|_| self == Self::Graphormer).zip(0..2).map(|(beside, which)| {
            let values = (0..length * length).map(|pair| bucket(which, (pair / length) as i32, (pair % length) as i32));
            let data = TensorData::new(values.collect(), [1, length, length]);
            lookup(Tensor::<3, Int>::from_data(data, &beside.device()))
        });
        let buckets: Vec<_> = buckets.collect();
        let learned: Vec<_> = learned.into_iter().map(lookup).collect();
        match self {
            Self::Hash => Attention::new().mask(Mask::keep(|at| {
                let hash = (0..HASH_ROUNDS).fold(at.q, |hash, round| (hash ^ (hash >> 7)) * (2 * round + 33) + at.kv);
                ((hash >> 9) & 3).ne(0) & at.distance.gt(-70)
            })),
            _ => Attention::new().score(Score::from_fn(|score, at| self.score(score, at, &learned, &buckets))),
        }
    }

    fn score(self, score: FloatExpr, at: Position, learned: &[Lookup], buckets: &[Lookup<Int>]) -> FloatExpr {
        match self {
            Self::Dot => (0..CHANNELS).fold(score, |sum, channel| {
                sum + learned[0].at((at.head, at.q, channel)) * learned[1].at((0, at.kv, channel)) * 0.25
            }),
            Self::Graphormer => {
                let [spatial, edge] = [0, 1].map(|which| buckets[which].at((at.batch, at.q, at.kv)));
                let table = |number: usize, bucket| learned[number].at((0, bucket, at.head));
                score + table(0, spatial) + table(1, edge) * table(2, spatial)
            }
            Self::ByHead => learned.iter().zip(0..).fold(score, |chosen, (bias, head)| {
                select((at.head % 6).eq(head), score + bias.at((0, at.q, at.kv)), chosen)
            }),
            Self::Perceptron => (0..PERCEPTRON_WIDTH).fold(score, |sum, unit| {
                let hidden = learned[0].at((0, 0, unit)) * (at.distance.float() / 64.0) + learned[1].at((0, 0, unit));
                sum + learned[2].at((0, at.head, unit)) * hidden.tanh() * 0.25
            }),
            Self::Chain => (0..CHAIN_LINKS).fold(score, |x, _| x + x.tanh() * 0.002),
            Self::Limit => (0..LIMIT_LINKS).fold(score, |x, link| x + learned[0].at((0, 0, link)) * x.tanh()),
            Self::Waves => (1..=WAVES).fold(score + learned[0].at((0, 0, at.distance)), |sum, wave| {
                sum + ((at.q * wave + at.kv * 3) % 17).float().sin() * 0.25
            }),
            Self::Hash => score,
        }
    }
}
