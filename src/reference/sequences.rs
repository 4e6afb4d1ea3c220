//! Packs and caches, one sequence at a time. Unlike the kernels, this reads their bounds on the host.

use super::{Origin, attend_batch, without_pairs};
use crate::{
    calls::Extra,
    check::real_dtype,
    fp8::dequantize,
    placement::{Indices, Placement, clamped, ranges, read},
    rule::Program,
};
use burn::tensor::{Int, Tensor, s};
use burn_flash_attention_kernels::{Problem, Sequences};
use std::{iter, ops::Range};

/// The rows of q of each sequence.
fn query_ranges(sequences: &Sequences<Indices>, tokens: usize) -> Vec<Range<usize>> {
    let offsets: Vec<i128> = match sequences {
        Sequences::Offsets { queries: offsets, .. } | Sequences::Cached { query_offsets: Some(offsets), .. } => {
            read(offsets)
        }
        Sequences::Lengths(lengths) => {
            let ends = read(lengths).into_iter().scan(0, |end, length| {
                *end += length.max(0);
                Some(*end)
            });
            iter::once(0).chain(ends).collect()
        }
        Sequences::Positions(ids) => {
            let starts = (0..).zip(read(ids)).filter(|&(token, id)| token == 0 || id == 0);
            starts.map(|(token, _)| token).chain([tokens as i128]).collect()
        }
        Sequences::Cached { lengths, .. } => {
            let count = read(lengths).len();
            (0..=count).map(|sequence| (tokens / count.max(1) * sequence) as i128).collect()
        }
        Sequences::Dense => unreachable!("a dense call is taken whole"),
    };
    ranges(&offsets, tokens)
}

/// Where a sequence's keys are.
enum Keys {
    Rows { batch: usize, rows: Range<usize> },
    Pages { pages: Vec<i32>, length: usize },
}

impl Keys {
    fn of_each(problem: &Problem, sequences: &Sequences<Indices>, [pages, _, page_size, _]: [usize; 4]) -> Vec<Self> {
        let in_pack = |all: Vec<Range<usize>>| all.into_iter().map(|rows| Self::Rows { batch: 0, rows }).collect();
        match sequences {
            Sequences::Offsets { keys, .. } => in_pack(ranges(&read(keys), problem.keys)),
            Sequences::Cached { lengths, table, .. } => {
                let table = table.as_ref().map(read);
                let of_one = |(sequence, length)| match (&table, clamped(length, problem.keys)) {
                    (Some(table), length @ 1..) => {
                        let own = &table[sequence * (problem.keys / page_size)..][..length.div_ceil(page_size)];
                        Self::Pages { pages: own.iter().map(|&page| clamped(page, pages - 1) as i32).collect(), length }
                    }
                    (_, length) => Self::Rows { batch: sequence, rows: 0..length },
                };
                read(lengths).into_iter().enumerate().map(of_one).collect()
            }
            _ => in_pack(query_ranges(sequences, problem.keys)),
        }
    }

    fn rows(&self) -> Range<usize> {
        match self {
            Self::Rows { rows, .. } => rows.clone(),
            Self::Pages { length, .. } => 0..*length,
        }
    }

    /// As a batch of one.
    fn gather(&self, pool: Tensor<4>) -> Tensor<4> {
        let ([_, heads, page_size, size], device) = (pool.dims(), pool.device());
        match self {
            _ if self.rows().is_empty() => Tensor::zeros([1, heads, 0, size], (&device, pool.dtype())),
            Self::Rows { batch, rows } => pool.slice(s![*batch, .., rows.clone()]),
            Self::Pages { pages, length } => {
                let own = pool.select(0, Tensor::<1, Int>::from_data(pages.as_slice(), &device));
                own.swap_dims(0, 1).reshape([1, heads, pages.len() * page_size, size]).narrow(2, 0, *length)
            }
        }
    }
}

pub(super) fn attend_each(
    problem: &Problem,
    program: &Program,
    Placement { sequences, fp8, .. }: &Placement,
    inputs: [Tensor<4>; 3],
    extra: Extra,
) -> (Tensor<4>, Tensor<3>) {
    let [q, k, v] = &inputs;
    // Joined to the inputs, so that each gets a gradient even if no sequence reads it. A cache needs none.
    let joined = if matches!(sequences, Sequences::Cached { .. }) { [q; 3] } else { inputs.each_ref() };
    let (out, mut lse) = without_pairs(problem, joined.map(|input| input.clone().cast(real_dtype(q.dtype()))), None);
    let mut out = out.cast(q.dtype());
    let each = query_ranges(sequences, problem.queries).into_iter().zip(Keys::of_each(problem, sequences, k.dims()));
    for (sequence, (queries, keys)) in
        each.enumerate().filter(|(_, (queries, _))| !queries.is_empty() && problem.heads > 0)
    {
        let own = Problem { queries: queries.len(), keys: keys.rows().len(), ..*problem };
        let origin = Origin { sequence, query: queries.start, key: keys.rows().start };
        let (rows, (first_seen, _)) = (s![.., .., queries], own.band.bounds(own.queries, own.keys));
        let read = |pool: &Tensor<4>, side: usize, size: usize| match fp8 {
            None if problem.may_list_recycled_pages() && first_seen > 0 && !own.is_empty() => {
                keys.gather(pool.clone()).slice_fill(s![.., .., ..own.keys.min(first_seen as usize)], 0.0)
            }
            None => keys.gather(pool.clone()),
            Some(_) if own.keys == 0 => Tensor::zeros([1, problem.key_heads, 0, size], &q.device()),
            Some(fp8) => {
                dequantize(keys.gather(pool.clone()), keys.gather(fp8.scales.clone()).narrow(3, side, 1), size)
            }
        };
        let (own_out, own_lse) = attend_batch(
            &own,
            program,
            origin,
            [q.clone().slice(rows), read(k, 0, problem.head_size), read(v, 1, problem.value_size)],
            extra,
        );
        (out, lse) = (out.slice_assign(rows, own_out), lse.slice_assign(rows, own_lse));
    }
    (out, if extra == Extra::Lse { lse } else { lse.without_autodiff() })
}
