//! Serving a queue of requests: continuous batching, chunked prefill, a shared prefix, and speculation by prompt lookup.

use super::generator::{Chunk, Generator, Outcome, PAGE_SIZE, greedy};
use burn_flash_attention::{KvCache, SequenceId};
use std::num::NonZeroUsize;

/// The longest run of last tokens that a lookup tries to find again.
const LONGEST_MATCH: usize = 3;

#[derive(Clone, Copy)]
pub struct Limits {
    /// The most requests that run at once.
    pub batch: NonZeroUsize,
    /// The most tokens of prompts in a step, so that a long prompt does not hold up those who decode.
    pub chunk: NonZeroUsize,
    /// The most guessed tokens for a request in a step.
    pub drafts: usize,
    /// The most tokens of an answer.
    pub answer: NonZeroUsize,
}

#[derive(Debug, Default)]
pub struct Counts {
    pub steps: usize,
    /// The tokens at the start of every prompt, which are computed and stored once.
    pub shared: usize,
    pub drafted: usize,
    pub accepted: usize,
}

struct Request {
    number: usize,
    sequence: SequenceId,
    /// The prompt, and the answer so far.
    tokens: Vec<u32>,
    prompt_length: usize,
}

/// A request's part of a step.
struct Turn {
    tokens: Vec<u32>,
    /// How many of them, at the end, are guesses.
    drafts: usize,
}

/// What followed the latest earlier place at which the text had its last tokens.
fn look_up(tokens: &[u32], most: usize) -> &[u32] {
    let follower = |size: usize| {
        let (earlier, last) = (&tokens[..tokens.len() - 1], tokens.get(tokens.len().checked_sub(size)?..)?);
        Some(&tokens[earlier.windows(size).rposition(|run| run == last)? + size..])
    };
    let drafts = (1..=LONGEST_MATCH).rev().find_map(follower).unwrap_or_default();
    &drafts[..most.min(drafts.len())]
}

/// Each prompt keeps a token of its own, whose logits start its answer.
fn shared_length(prompts: &[Vec<u32>]) -> usize {
    let common = |own: &Vec<u32>| own[..own.len() - 1].iter().zip(&prompts[0]).take_while(|(a, b)| a == b).count();
    prompts.iter().map(common).min().unwrap_or(0)
}

struct Server<'a> {
    generator: &'a Generator,
    limits: Limits,
    cache: KvCache,
    running: Vec<Request>,
    counts: Counts,
}

/// Calls `answer` with the number and the new tokens of each request, as it ends.
pub fn serve(
    generator: &Generator,
    prompts: &[Vec<u32>],
    limits: Limits,
    mut answer: impl FnMut(usize, &[u32]) -> Outcome<()>,
) -> Outcome<Counts> {
    let (longest, shared) = (generator.longest(prompts, limits.answer.get())?, shared_length(prompts));
    // With room for the longest text in every place of the batch, no request ever has to be set back.
    let own_pages = longest.div_ceil(PAGE_SIZE) - shared / PAGE_SIZE;
    let pages = shared.div_ceil(PAGE_SIZE) + limits.batch.get().min(prompts.len()).max(1) * own_pages;
    let (mut cache, counts) = (generator.cache(pages, longest)?, Counts { shared, ..Counts::default() });
    let prefix = cache.open();
    for tokens in prompts.iter().take(1).flat_map(|first| first[..shared].chunks(limits.chunk.get())) {
        generator.step(&mut cache, &[Chunk { sequence: prefix, tokens, scored: 1 }])?;
    }

    let (mut server, mut queue) =
        (Server { generator, limits, cache, running: Vec::new(), counts }, prompts.iter().enumerate());
    loop {
        for (number, prompt) in queue.by_ref().take(limits.batch.get() - server.running.len()) {
            let sequence = server.cache.fork(prefix, shared)?;
            server.running.push(Request { number, sequence, tokens: prompt.clone(), prompt_length: prompt.len() });
        }
        if server.running.is_empty() {
            return Ok(server.counts);
        }
        for ended in server.step()? {
            server.cache.free(ended.sequence)?;
            answer(ended.number, &ended.tokens[ended.prompt_length..])?;
        }
    }
}

impl Server<'_> {
    /// Earlier requests come first, so a later one's turn may be empty.
    fn turns(&self) -> Outcome<Vec<Turn>> {
        let mut budget = self.limits.chunk.get();
        let turn = |Request { sequence, tokens, prompt_length, .. }: &Request| {
            let (missing, answered) = (&tokens[self.cache.length(*sequence)?..], tokens.len() - prompt_length);
            if answered == 0 {
                let chunk = &missing[..missing.len().min(budget)];
                budget -= chunk.len();
                return Ok(Turn { tokens: chunk.into(), drafts: 0 });
            }
            let drafts = look_up(tokens, self.limits.drafts.min(self.limits.answer.get() - answered - 1));
            Ok(Turn { tokens: [missing, drafts].concat(), drafts: drafts.len() })
        };
        self.running.iter().map(turn).collect()
    }

    /// Gives the requests that end.
    fn step(&mut self) -> Outcome<Vec<Request>> {
        let turns = self.turns()?;
        let scored = |turn: &Turn| turn.tokens.len().min(turn.drafts + 1);
        let chunks: Vec<_> = (self.running.iter().zip(&turns))
            .map(|(request, turn)| Chunk { sequence: request.sequence, tokens: &turn.tokens, scored: scored(turn) })
            .collect();
        let mut choices = greedy(self.generator.step(&mut self.cache, &chunks)?)?.into_iter();
        self.counts.steps += 1;

        for (request, turn) in self.running.iter_mut().zip(&turns) {
            let choices: Vec<u32> = choices.by_ref().take(scored(turn)).collect();
            if self.cache.length(request.sequence)? < request.tokens.len() {
                continue;
            }
            // A choice counts if every draft before it was the model's own choice.
            let drafts = &turn.tokens[turn.tokens.len() - turn.drafts..];
            let is_accepted = |(draft, choice): &(&u32, &u32)| draft == choice && !self.generator.ends_text(**choice);
            let accepted = drafts.iter().zip(&choices).take_while(is_accepted).count();
            request.tokens.extend(&choices[..=accepted]);
            self.cache.truncate(request.sequence, request.tokens.len() - 1)?;
            self.counts.drafted += turn.drafts;
            self.counts.accepted += accepted;
        }
        let has_ended = |request: &mut Request| {
            let answer = &request.tokens[request.prompt_length..];
            answer.len() == self.limits.answer.get()
                || answer.last().is_some_and(|&last| self.generator.ends_text(last))
        };
        Ok(self.running.extract_if(.., has_ended).collect())
    }
}
