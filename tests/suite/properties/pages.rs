//! The cache against a model that keeps each sequence's tokens in a list.

use super::check;
use crate::harness::{Array, Target, round_to_e4m3};
use burn::tensor::{Device, Tensor, capture};
use burn_flash_attention::{Attention, CacheError, KvCache, KvCacheConfig, Mask, Score, SequenceId, Step, overwrite};
use proptest::{collection::vec, prelude::*, sample::Index, test_runner::TestCaseResult};
use std::{
    collections::{BTreeMap, HashSet},
    ops::Range,
};

tests! {
    All: cache_equals_its_model;
    Engines: cache_in_a_graph_equals_its_model;
}

const PAGES: usize = 10;
const PAGE_SIZE: usize = 16;
const CHANNELS: usize = 8;
/// The most sequences of a batch, and the most tokens.
const ROOM: [usize; 2] = [4, 136];

#[derive(Debug, Clone)]
enum Operation {
    Open,
    Free(Index),
    /// A sequence, and how far the end of the prefix lies before its own.
    Fork(Index, usize),
    /// The same, and which of the tokens after the prefix stay. With none it truncates.
    Keep(Index, usize, Vec<bool>),
    /// So many tokens for each of the first sequences.
    Reserve(Vec<usize>),
}

#[derive(Clone)]
struct Sequence {
    id: SequenceId,
    values: Vec<f64>,
    /// The model's own names for them, by their place in the sequence.
    pages: BTreeMap<usize, usize>,
    /// The first position that the window has to keep.
    oldest: usize,
}

#[derive(Clone)]
struct Model {
    window: usize,
    slack: usize,
    /// A key's weight shows its position and the query's. Otherwise all are equal, and prefixes are read once.
    shows_places: bool,
    /// The values are the keys.
    is_latent: bool,
    sequences: Vec<Sequence>,
    /// Makes each name of a page new, and each value unlike its neighbours.
    serial: usize,
}

impl Model {
    fn next(&mut self) -> usize {
        self.serial += 1;
        self.serial
    }

    fn pages(&self) -> impl Iterator<Item = usize> {
        self.sequences.iter().flat_map(|sequence| sequence.pages.values().copied())
    }

    fn used_pages(&self) -> usize {
        self.pages().collect::<HashSet<_>>().len()
    }

    fn seen(&self, position: usize) -> Range<usize> {
        (position + 1).saturating_sub(self.window)..position + 1
    }

    /// Gives a sequence pages of its own for `rows`.
    fn write(&mut self, number: usize, rows: Range<usize>) {
        for slot in rows.map(|row| row / PAGE_SIZE) {
            let page = self.sequences[number].pages.get(&slot).copied();
            if self.pages().filter(|&other| Some(other) == page).count() != 1 {
                let own = self.next();
                self.sequences[number].pages.insert(slot, own);
            }
        }
    }

    /// `false` if the window has lost keys that this needs.
    fn keep(&mut self, number: usize, prefix: usize, nodes: &[usize]) -> bool {
        let is_emptied = prefix + nodes.len() == 0;
        let is_at_hand = is_emptied || self.seen(prefix).start >= self.sequences[number].oldest;
        let own = &mut self.sequences[number];
        own.values = (0..prefix).chain(nodes.iter().map(|node| prefix + node)).map(|row| own.values[row]).collect();
        own.pages.retain(|slot, _| slot * PAGE_SIZE < own.values.len());
        own.oldest *= usize::from(!is_emptied);
        let in_place = nodes.iter().enumerate().filter(|&(row, &node)| row == node).count();
        self.write(number, prefix + in_place..prefix + nodes.len());
        is_at_hand
    }

    /// Gives the new values, and the output for each.
    fn grow(&mut self, counts: &[usize]) -> [Vec<f64>; 2] {
        let growing = || counts.iter().copied().enumerate().filter(|&(_, count)| count > 0);
        for (number, _) in growing() {
            let needed = self.seen(self.sequences[number].values.len()).start.saturating_sub(self.slack);
            let own = &mut self.sequences[number];
            own.oldest = own.oldest.max(needed);
            own.pages.retain(|slot, _| (slot + 1) * PAGE_SIZE > own.oldest);
        }
        let (mut new, mut outputs) = (Vec::new(), Vec::new());
        for (number, count) in growing() {
            let first = self.sequences[number].values.len();
            self.write(number, first..first + count);
            for position in first..first + count {
                // An FP8 cache holds these exactly.
                let value = round_to_e4m3((self.next() * 37 % 101 + 1) as f64);
                self.sequences[number].values.push(value);
                let weighted = |key: usize| if self.shows_places { (key + position + 1) as f64 } else { 1.0 };
                let sum: f64 = self.seen(position).map(|key| weighted(key) * self.sequences[number].values[key]).sum();
                new.push(value);
                outputs.push(sum / self.seen(position).map(weighted).sum::<f64>());
            }
        }
        [new, outputs]
    }
}

/// Reserves a batch, and gives the outputs for its values.
type Serve<'a> = dyn FnMut(&mut KvCache, &[(SequenceId, usize)], Vec<f64>) -> Result<Array, CacheError> + 'a;

fn apply(model: &mut Model, cache: &mut KvCache, serve: &mut Serve<'_>, operation: Operation) -> TestCaseResult {
    let (mut after, count) = (model.clone(), model.sequences.len());
    let choose = |which: Index, back: usize| {
        let Sequence { id, values, .. } = which.get(&model.sequences);
        (which.index(count), *id, values.len().saturating_sub(back))
    };
    let (is_at_hand, outcome) = match operation {
        Operation::Free(which) if count > 0 => (true, cache.free(after.sequences.remove(which.index(count)).id)),
        Operation::Fork(which, back) if count > 0 => {
            let (number, id, prefix) = choose(which, back);
            after.sequences.push(model.sequences[number].clone());
            let is_at_hand = after.keep(count, prefix, &[]);
            after.write(count, prefix - prefix % PAGE_SIZE..prefix);
            (is_at_hand, cache.fork(id, prefix).map(|fork| after.sequences[count].id = fork))
        }
        Operation::Keep(which, back, stays) if count > 0 => {
            let (number, id, prefix) = choose(which, back);
            let drafts = model.sequences[number].values.len() - prefix;
            let nodes: Vec<usize> = (0..drafts.min(stays.len())).filter(|&node| stays[node]).collect();
            let outcome =
                if nodes.is_empty() { cache.truncate(id, prefix) } else { cache.keep_branch(id, prefix, &nodes) };
            (after.keep(number, prefix, &nodes), outcome)
        }
        Operation::Reserve(mut counts) => {
            counts.truncate(count);
            let batch: Vec<_> = model.sequences.iter().map(|sequence| sequence.id).zip(counts.clone()).collect();
            let [new, expected] = after.grow(&counts);
            let outcome = serve(cache, &batch, new);
            for (got, expected) in outcome.iter().flat_map(|got| got.values.chunks(CHANNELS)).zip(expected) {
                prop_assert!(got.iter().all(|got| (got / expected - 1.0).abs() < 2e-3), "{got:?}, not {expected}");
            }
            (true, outcome.map(drop))
        }
        _ => {
            after.sequences.push(Sequence { id: cache.open(), values: Vec::new(), pages: BTreeMap::new(), oldest: 0 });
            (true, Ok(()))
        }
    };
    match outcome {
        Err(CacheError::BeyondWindow { .. }) => prop_assert!(!is_at_hand),
        Err(CacheError::OutOfPages { needed, free, .. }) => prop_assert_eq!(after.used_pages() + free, PAGES + needed),
        outcome => {
            outcome?;
            prop_assert!(is_at_hand && after.used_pages() <= PAGES);
            *model = after;
        }
    }
    prop_assert_eq!(cache.free_pages(), PAGES - model.used_pages());
    for sequence in &model.sequences {
        prop_assert_eq!(cache.length(sequence.id)?, sequence.values.len());
    }
    Ok(())
}

#[derive(Debug, Clone, Copy)]
struct Settings {
    /// With its slack.
    window: Option<(usize, usize)>,
    is_fp8: bool,
    is_latent: bool,
    shows_places: bool,
}

fn histories() -> impl Strategy<Value = (Settings, Vec<Operation>)> {
    let back = || prop_oneof![0..6usize, 10..40usize, Just(usize::MAX)];
    let operation = prop_oneof![
        1 => Just(Operation::Open),
        2 => any::<Index>().prop_map(Operation::Free),
        3 => (any::<Index>(), back()).prop_map(|(which, back)| Operation::Fork(which, back)),
        2 => (any::<Index>(), back()).prop_map(|(which, back)| Operation::Keep(which, back, Vec::new())),
        2 => (any::<Index>(), back(), vec(any::<bool>(), 40)).prop_map(|(which, back, stays)| Operation::Keep(which, back, stays)),
        7 => vec(prop_oneof![0..3usize, 14..35usize], 0..=ROOM[0]).prop_map(Operation::Reserve),
    ];
    let window = proptest::option::of((1..40usize, prop_oneof![Just(0), 0..20usize]));
    let sometimes = || proptest::bool::weighted(0.3);
    let settings =
        (window, any::<bool>(), sometimes(), sometimes()).prop_map(|(window, is_fp8, is_latent, shows_places)| {
            Settings { window, is_fp8, is_latent, shows_places: shows_places || window.is_some() }
        });
    (settings, vec(operation, 20..40))
}

fn start(target: &Target, Settings { window, is_fp8, is_latent, shows_places }: Settings) -> (Model, KvCache) {
    let config = KvCacheConfig::new(2, 1, CHANNELS, PAGES).with_dtype(target.dtype()).with_fp8(Some(is_fp8));
    let config = config.with_window(window.map(|(size, _)| size)).with_window_slack(window.map(|(_, slack)| slack));
    let config = config.with_values_in_keys(is_latent.then_some(CHANNELS));
    let ((window, slack), mut cache) = (window.unwrap_or((usize::MAX, 0)), config.init(&target.device).unwrap());
    cache.share_any_prefix();
    (Model { window, slack, shows_places, is_latent, sequences: Vec::new(), serial: 0 }, cache)
}

/// A second cache of the same model, with a sequence that has no room for another token, and its step.
fn full_cache() -> (KvCache, SequenceId, Step) {
    let mut cache = KvCacheConfig::new(1, 1, CHANNELS, 1).init(&Device::flex()).unwrap();
    let sequence = cache.open();
    let step = cache.reserve(&[(sequence, PAGE_SIZE)]).unwrap();
    (cache, sequence, step)
}

fn tokens(target: &Target, values: &[f64]) -> Tensor<3> {
    Array::from_fn([values.len(), 1, CHANNELS], |[token, ..]| values[token])
        .tensor(&target.plain_device(), target.dtype())
}

fn attend(target: &Target, model: &Model, step: &Step, values: Tensor<3>) -> Tensor<3> {
    step.write(0, values.clone(), values.zeros_like()).unwrap();
    step.write(1, if model.is_latent { values.clone() } else { values.zeros_like() }, values.clone()).unwrap();
    let weights = model.shows_places.then(|| Score::from_fn(|_, at| (at.kv + at.position + 1).float().ln()));
    let attention = weights.into_iter().fold(Attention::new().mask(Mask::last_keys(model.window)), Attention::score);
    target.forced(attention).forward_cached(values.zeros_like(), &step.keys(1).unwrap())
}

fn cache_equals_its_model(target: &Target) {
    check(if target.engine.is_some() { target.size(12, 40) } else { 300 }, histories(), |(settings, operations)| {
        let (mut model, mut cache) = start(target, settings);
        let (empty, (mut full, filler, _)) = (model.clone(), full_cache());
        let mut serve = |cache: &mut KvCache, batch: &[_], values: Vec<f64>| {
            assert!(KvCache::reserve_all([(cache, batch), (&mut full, &[(filler, 1)])]).is_err());
            let [step, _] = KvCache::reserve_all([(cache, batch), (&mut full, &[(filler, 0)])])?;
            Ok(Array::of(attend(target, &empty, &step, tokens(target, &values))))
        };
        operations.into_iter().try_for_each(|operation| apply(&mut model, &mut cache, &mut serve, operation))
    });
}

/// It is recorded for a batch in which two sequences share a page, and replayed for any.
fn cache_in_a_graph_equals_its_model(target: &Target) {
    check(target.size(8, 40), histories(), |(settings, operations)| {
        let (mut model, mut cache) = start(target, settings);
        let (parent, input) = (cache.open(), tokens(target, &[0.0; ROOM[1]]));
        attend(target, &model, &cache.reserve(&[(parent, PAGE_SIZE)])?, tokens(target, &[0.0; PAGE_SIZE]));
        let (fork, long, idle) = (cache.fork(parent, PAGE_SIZE)?, cache.open(), cache.open());
        let largest = [(parent, PAGE_SIZE), (fork, PAGE_SIZE), (long, ROOM[1] - 2 * PAGE_SIZE), (idle, 0)];
        let (step, empty) = (cache.reserve(&largest)?, model.clone());
        let mut graph = capture(&target.plain_device(), || attend(target, &empty, &step, input.clone()));
        largest.into_iter().try_for_each(|(sequence, _)| cache.free(sequence))?;

        let (mut full, filler, other) = full_cache();
        let mut serve = |cache: &mut KvCache, batch: &[_], mut values: Vec<f64>| {
            assert!(KvCache::reserve_all_into([(cache, &step, batch), (&mut full, &other, &[(filler, 1)])]).is_err());
            KvCache::reserve_all_into([(cache, &step, batch), (&mut full, &other, &[(filler, 0)])])?;
            values.resize(ROOM[1], f64::NAN);
            overwrite(&input, tokens(target, &values))?;
            // SAFETY: the tensors that the graph reads are alive, and nothing else uses the device.
            Ok(Array::of(unsafe { graph.replay() }.clone()))
        };
        operations.into_iter().try_for_each(|operation| apply(&mut model, &mut cache, &mut serve, operation))
    });
}
