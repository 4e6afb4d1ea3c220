//! Random problems of every kind against the oracle. `SWEEP_SEEDS=A..B/STEP` draws other seeds.
//!
//! The call, the rule, the type and the head size follow from the seed modulo 64, so a process that takes every sixteenth
//! seed compiles few kernels. Lengths, strides, heads and windows are drawn freely.

use crate::{
    harness::{Array, Case, Meaning, Pack, Stored, Target, as_batch, as_pack},
    layouts::views,
};
use burn::tensor::{DType, Tensor};
use burn_flash_attention::{Attention, Mask, Score, lookup, param};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

tests! {
    All: random_problems;
    TensorCores: wide_problems;
    Ampere: unforced_problems;
    Portable: gradients_that_nearly_cancel;
}

type Sizes = [[usize; 2]; 4];

const NARROW: Sizes = [[24; 2], [64; 2], [128; 2], [200; 2]];
const WIDE: Sizes = [[320; 2], [384; 2], [512; 2], [576, 512]];
const FEWEST_ROWS: usize = 48;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Call {
    Batch,
    Pack,
    Cache,
    Pages,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Rule {
    Band,
    Deterministic,
    BlocksAndSoftcap,
    TableAndSinks,
}

#[derive(Debug)]
struct Problem {
    call: Call,
    rule: Rule,
    dtype: DType,
    /// Of a key and of a value.
    sizes: [usize; 2],
    /// Of q, and of k and v.
    heads: [usize; 2],
    /// A batch has as many entries as this has sequences, each like the first.
    pack: Pack,
    window: [usize; 2],
    block: i32,
}

impl Problem {
    fn draw(target: &Target, sizes: Sizes, seed: u64, rng: &mut StdRng) -> Self {
        let kind = seed as usize % 64;
        let call = [Call::Batch, Call::Pack, Call::Cache, Call::Pages][kind % 4];
        let is_cached = matches!(call, Call::Cache | Call::Pages);
        let (sequences, key_heads) = (rng.random_range(1..=4), rng.random_range(1..=2));
        // Then tiles are split: in forward if there are few queries, and in backward if there are few keys.
        let is_lopsided = target.has_tensor_cores() && rng.random_bool(0.25);
        let mut lengths = |longest: &[usize]| -> Vec<usize> {
            let length = |_| {
                let longest = *longest.choose(rng).unwrap();
                rng.random_range(usize::from(call == Call::Batch)..=longest)
            };
            (0..sequences).map(length).collect()
        };
        let (queries, keys) = match is_cached {
            true => (lengths(&[1, 1, 4, 90]), lengths(&[20, 300, 1200])),
            false if is_lopsided => (lengths(&[4, 70]), lengths(&[3000])),
            false => (lengths(&[4, 70, 200]), lengths(&[4, 70, 200])),
        };
        let is_turned = is_lopsided && !is_cached && rng.random_bool(0.5);
        let (queries, keys) = if is_turned { (keys, queries) } else { (queries, keys) };
        // The yardstick is the largest unfused error, which over a few rows can be small by luck.
        let rows = if call == Call::Batch { sequences * queries[0] } else { queries.iter().sum() };
        let key_heads = FEWEST_ROWS.div_ceil(rows.max(1)).clamp(key_heads, if is_cached { 4 } else { FEWEST_ROWS });
        // Then backward may take a group's heads for one.
        let has_few_queries = is_lopsided && call == Call::Batch && queries[0] <= 4;
        let is_self_attention = !is_cached && !is_lopsided && rng.random_bool(0.5);
        Self {
            call,
            rule: [Rule::Band, Rule::Deterministic, Rule::BlocksAndSoftcap, Rule::TableAndSinks][(kind + kind / 4) % 4],
            dtype: target.dtypes()[kind % 5 % target.dtypes().len()],
            sizes: sizes[(kind / 16 + kind / 2) % 4],
            heads: [key_heads * rng.random_range(1..=if is_cached || has_few_queries { 12 } else { 3 }), key_heads],
            pack: Pack::cross(&queries, if is_self_attention { &queries } else { &keys })
                .between(rng.random_range(0..3) * 33, 1),
            window: [[30, 150, 5000], [0, 0, 5000]].map(|reaches| *reaches.choose(rng).unwrap()),
            block: rng.random_range(1..200),
        }
    }

    fn case(&self) -> Case {
        let (_, queries, keys) = self.pack.sequences().next().unwrap();
        let (batch, [queries, keys]) = match self.call {
            Call::Batch => (self.pack.sequences().count(), [queries.len(), keys.len()]),
            _ => (1, self.pack.tokens()),
        };
        let case = Case::cross(
            [batch, self.heads[0], queries, self.sizes[0]],
            [self.heads[1], keys, self.sizes[1]],
            self.dtype,
        );
        case.learning_random(&[self.heads[0]]).learning_random(&[41])
    }

    /// `learned` gives the case's learned arrays.
    fn attention(&self, learned: impl Fn(usize) -> Tensor<1>) -> Attention {
        let banded = Attention::new().mask(Mask::window(self.window[0], self.window[1]));
        match self.rule {
            Rule::Band => banded,
            Rule::Deterministic => banded.deterministic(true),
            Rule::BlocksAndSoftcap => banded
                .mask(Mask::keep(|at| ((at.kv / param(self.block) + at.batch) % 3).ne(1)))
                .score(Score::softcap(4.0)),
            Rule::TableAndSinks => {
                let table = lookup(learned(1));
                banded.sinks(learned(0)).score(Score::from_fn(|score, at| score + table.at(at.distance + 20)))
            }
        }
    }

    fn meaning(&self) -> Meaning<'_> {
        let band = -(self.window[1] as i32)..=self.window[0] as i32;
        let has_blocks = self.rule == Rule::BlocksAndSoftcap;
        let kept = Meaning::keeping(move |at| {
            band.contains(&at.distance) && !(has_blocks && (at.kv / self.block + at.batch) % 3 == 1)
        });
        let scored = match self.rule {
            Rule::Band | Rule::Deterministic => kept,
            Rule::BlocksAndSoftcap => kept.scoring(|score, _, _| 4.0 * (score / 4.0).tanh()),
            Rule::TableAndSinks => {
                kept.scoring(|score, at, read| score + read.at(1, &[at.distance + 20])).with_sinks(0)
            }
        };
        if self.call == Call::Batch { scored } else { scored.within(&self.pack) }
    }

    fn faults(&self, target: &Target, rng: &mut StdRng) -> Vec<String> {
        let (case, device) = (self.case(), target.plain_device());
        let stored = match self.call {
            Call::Cache => Stored::contiguous(&case, &self.pack, self.pack.lengths().max().unwrap() as usize + 1),
            Call::Pages => Stored::paged(&case, &self.pack, 16 << rng.random_range(0..4)),
            Call::Batch | Call::Pack => {
                let results = case.run_with(target, |learned, inputs| {
                    let attention = target.forced(self.attention(|number| learned.get(number)));
                    let [q, k, v] = inputs.map(|input| views().choose(rng).unwrap()(input));
                    match self.call {
                        Call::Batch => attention.forward_with_lse(q, k, v),
                        _ => as_batch(attention.forward_packed_with_lse(
                            as_pack(q),
                            as_pack(k),
                            as_pack(v),
                            &self.pack.packing(&device),
                        )),
                    }
                });
                return case.faults(&results, &self.meaning());
            }
        };
        let attention =
            target.forced(self.attention(|number| Array::tensor(&case.learned[number], &device, DType::F32)));
        let (q, keys) = (as_pack(case.q.tensor(&device, self.dtype)), stored.keys_of(&self.pack, self.dtype, &device));
        case.output_faults(target, as_batch(attention.forward_cached_with_lse(q, &keys)), &self.meaning())
    }
}

fn verify_seeds(target: &Target, sizes: Sizes, seeds: impl IntoIterator<Item = u64>) {
    let fault = |seed: u64| {
        let rng = &mut StdRng::seed_from_u64(seed);
        let problem = Problem::draw(target, sizes, seed, rng);
        let faults = problem.faults(target, rng);
        (!faults.is_empty()).then(|| format!("seed {seed}: {problem:?}\n{}", faults.join("\n")))
    };
    let faults: Vec<String> = seeds.into_iter().filter_map(fault).collect();
    assert!(faults.is_empty(), "{}", faults.join("\n\n"));
}

fn random_problems(target: &Target) {
    verify_seeds(target, NARROW, chosen_seeds());
}

/// Small calls and the two passes of a call get other kernels than a forced engine gives them.
fn unforced_problems(target: &Target) {
    verify_seeds(&target.unforced(), NARROW, chosen_seeds());
}

fn wide_problems(target: &Target) {
    verify_seeds(target, WIDE, chosen_seeds());
}

fn chosen_seeds() -> impl Iterator<Item = u64> {
    let text = std::env::var("SWEEP_SEEDS").unwrap_or("0..8/1".into());
    let numbers: Option<Vec<u64>> = text.replace("..", "/").split('/').map(|number| number.parse().ok()).collect();
    let Some(&[first, end, step @ (1..)]) = numbers.as_deref() else {
        panic!("SWEEP_SEEDS is A..B/STEP, not `{text}`")
    };
    (first..end).step_by(step as usize)
}

/// These have f32 gradients over a few keys or queries. They break the accuracy rule if dot products are summed plainly,
/// or the last if the table's gradient takes its deltas from the output.
fn gradients_that_nearly_cancel(target: &Target) {
    let cases = [
        (200, [16, 8], Pack::cross(&[3; 2], &[1; 2]), 30),
        (200, [48, 48], Pack::cross(&[1], &[33]), 5000),
        (64, [72, 24], Pack::of(&[2]), 30),
        (64, [16, 8], Pack::cross(&[3; 2], &[1; 2]), 30),
    ];
    for (size, heads, pack, reach) in cases {
        let (call, rule, dtype) = (Call::Batch, Rule::TableAndSinks, DType::F32);
        let problem = Problem { call, rule, dtype, sizes: [size; 2], heads, pack, window: [reach, 0], block: 1 };
        assert_eq!(problem.faults(target, &mut StdRng::seed_from_u64(0)), [""; 0], "{problem:?}");
    }
}
