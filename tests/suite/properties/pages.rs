//! The cache against a model that keeps each sequence's tokens in a list.

use super::check;
use crate::harness::{Array, Target};
use burn::tensor::DType;
use burn_flash_attention::{Attention, CacheError, KvCache, KvCacheConfig, SequenceId};
use proptest::{collection::vec, prelude::*, sample::Index, test_runner::TestCaseResult};
use std::collections::HashSet;

tests! {
    Host: cache_equals_its_model;
}

const PAGES: usize = 7;
const PAGE_SIZE: usize = 16;

#[derive(Debug, Clone)]
enum Operation {
    Open,
    Free(Index),
    /// A sequence, and the end of the prefix.
    Fork(Index, Index),
    /// So many tokens for each of the first sequences.
    Reserve(Vec<usize>),
}

#[derive(Clone)]
struct Sequence {
    id: SequenceId,
    values: Vec<f64>,
    /// The model's own names for them.
    pages: Vec<usize>,
}

struct Model<'a> {
    target: &'a Target,
    cache: KvCache,
    sequences: Vec<Sequence>,
    /// Makes each value and each name of a page new.
    serial: usize,
}

impl Model<'_> {
    fn next(&mut self) -> usize {
        self.serial += 1;
        self.serial
    }

    fn free_pages(&self) -> usize {
        PAGES - self.sequences.iter().flat_map(|sequence| &sequence.pages).collect::<HashSet<_>>().len()
    }

    fn fork(&mut self, parent: Sequence, prefix: usize) -> TestCaseResult {
        let is_copied = !prefix.is_multiple_of(PAGE_SIZE);
        let forked = self.cache.fork(parent.id, prefix);
        prop_assert_eq!(forked.is_err(), is_copied && self.free_pages() == 0);
        if let Ok(id) = forked {
            let pages =
                parent.pages[..prefix / PAGE_SIZE].iter().copied().chain(is_copied.then(|| self.next())).collect();
            self.sequences.push(Sequence { id, values: parent.values[..prefix].into(), pages });
        }
        Ok(())
    }

    /// Every query is zero, and so gives the mean of all its sequence's values.
    fn reserve(&mut self, counts: &[usize]) -> TestCaseResult {
        let growing = || self.sequences.iter().zip(counts.iter().copied());
        let batch: Vec<_> = growing().map(|(sequence, count)| (sequence.id, count)).collect();
        let more = |(own, count): (&Sequence, usize)| (own.values.len() + count).div_ceil(PAGE_SIZE) - own.pages.len();
        let (needed, free) = (growing().map(more).sum::<usize>(), self.free_pages());
        let step = match self.cache.reserve(&batch) {
            Err(CacheError::OutOfPages { needed: said, .. }) if said == needed && needed > free => return Ok(()),
            step => step?,
        };
        prop_assert!(needed <= free);
        let (mut new, mut means) = (Vec::new(), Vec::new());
        for (number, &(_, count)) in batch.iter().enumerate() {
            let mut own = self.sequences[number].clone();
            own.values.extend((0..count).map(|_| self.next() as f64));
            own.pages.resize_with(own.values.len().div_ceil(PAGE_SIZE), || self.next());
            new.extend(&own.values[own.values.len() - count..]);
            means.extend(vec![own.values.iter().sum::<f64>() / own.values.len() as f64; count]);
            self.sequences[number] = own;
        }
        let values =
            Array { shape: vec![new.len(), 1, 1], values: new }.tensor(&self.target.plain_device(), DType::F32);
        step.write(0, values.zeros_like(), values.clone())?;
        let got = Array::of(Attention::new().try_forward_cached(values.zeros_like(), &step.keys(0)?)?).values;
        prop_assert!(
            got.iter().zip(&means).all(|(got, mean)| (got / mean - 1.0).abs() < 1e-5),
            "{got:?}, not {means:?}"
        );
        Ok(())
    }

    fn apply(&mut self, operation: Operation) -> TestCaseResult {
        match operation {
            Operation::Free(which) if !self.sequences.is_empty() => {
                self.cache.free(self.sequences.remove(which.index(self.sequences.len())).id)?;
            }
            Operation::Fork(which, prefix) if !self.sequences.is_empty() => {
                let parent = which.get(&self.sequences).clone();
                let prefix = prefix.index(parent.values.len() + 1);
                self.fork(parent, prefix)?;
            }
            Operation::Reserve(counts) => self.reserve(&counts)?,
            _ => self.sequences.push(Sequence { id: self.cache.open(), values: Vec::new(), pages: Vec::new() }),
        }
        prop_assert_eq!(self.cache.free_pages(), self.free_pages());
        for sequence in &self.sequences {
            prop_assert_eq!(self.cache.length(sequence.id)?, sequence.values.len());
        }
        Ok(())
    }
}

fn cache_equals_its_model(target: &Target) {
    let operation = prop_oneof![
        1 => Just(Operation::Open),
        2 => any::<Index>().prop_map(Operation::Free),
        2 => any::<(Index, Index)>().prop_map(|(which, prefix)| Operation::Fork(which, prefix)),
        4 => vec(prop_oneof![0..3usize, 14..35usize], 0..5).prop_map(Operation::Reserve),
    ];
    check(200, vec(operation, 1..30), |operations| {
        let cache = KvCacheConfig::new(1, 1, 1, PAGES).init(&target.device)?;
        let mut model = Model { target, cache, sequences: Vec::new(), serial: 0 };
        operations.into_iter().try_for_each(|operation| model.apply(operation))
    });
}
