//! Decoding a batch of prompts.

use super::{checkpoint::Checkpoint, config::LlamaConfig, llama::Llama};
use burn::tensor::{DType, Device, Int, Tensor};
use burn_flash_attention::{Attention, CacheError, KvCache, KvCacheConfig, Mask, Precision, SequenceId};
use serde_json::Value;
use std::error::Error;

pub const PAGE_SIZE: usize = 16;

pub type Outcome<T> = Result<T, Box<dyn Error>>;

pub struct Generator {
    model: Llama,
    config: LlamaConfig,
    attentions: Vec<Attention>,
    /// The tokens that end a text.
    ends: Vec<u64>,
    dtype: DType,
    model_device: Device,
    /// The attention runs where its cache is.
    cache_device: Device,
}

/// What a step adds to one sequence.
pub struct Chunk<'a> {
    pub sequence: SequenceId,
    pub tokens: &'a [u32],
    /// For how many of its last tokens the logits are wanted.
    pub scored: usize,
}

/// The likeliest token of each row of logits.
pub fn greedy(logits: Tensor<2>) -> Outcome<Vec<u32>> {
    Ok(logits.argmax(1).try_into_data()?.iter().collect())
}

impl Generator {
    pub fn load(
        checkpoint: &Checkpoint,
        dtype: DType,
        [model_device, cache_device]: [Device; 2],
    ) -> Result<Self, String> {
        let config = LlamaConfig::parse(checkpoint.json("config.json")?)?;
        let model = Llama::load(checkpoint, &config, dtype, &model_device)?;
        let generation: Value = checkpoint.optional_json("generation_config.json")?.unwrap_or_default();
        let listed = |ends: &Value| ends.as_array().cloned().unwrap_or(vec![ends.clone()]);
        let ends = [&config.eos_token_id, &generation["eos_token_id"]].map(listed).concat();
        // With TF32, a near tie between two tokens could fall the other way than in Hugging Face's f32.
        let exact = Attention::new().scale(config.scale()).precision(Precision::Exact);
        let of_layer = |layer| exact.clone().mask(config.window(layer).map_or(Mask::causal(), Mask::last_keys));
        let attentions = (0..config.num_hidden_layers).map(of_layer).collect();
        let ends = ends.iter().filter_map(Value::as_u64).collect();
        Ok(Self { model, config, attentions, ends, dtype, model_device, cache_device })
    }

    pub fn ends_text(&self, token: u32) -> bool {
        self.ends.contains(&token.into())
    }

    /// The most tokens that a text can have, with `count` after its prompt.
    pub fn longest(&self, prompts: &[Vec<u32>], count: usize) -> Result<usize, String> {
        let longest = prompts.iter().map(Vec::len).max().unwrap_or(0).saturating_add(count);
        let (positions, vocabulary) = (self.config.max_position_embeddings, self.config.vocab_size);
        match prompts.iter().flatten().find(|&&token| token as usize >= vocabulary) {
            Some(token) => Err(format!("a prompt has token {token}, but the model knows {vocabulary}")),
            None if prompts.iter().any(Vec::is_empty) => Err("a prompt has no tokens".into()),
            None if longest > positions => {
                Err(format!("a text would have {longest} tokens, but the model knows {positions} positions"))
            }
            None => Ok(longest),
        }
    }

    pub fn cache_config(&self, pages: usize, longest: usize) -> KvCacheConfig {
        KvCacheConfig::new(self.config.num_hidden_layers, self.config.key_heads(), self.config.head_size(), pages)
            .with_page_size(PAGE_SIZE)
            .with_max_length(Some(longest))
            .with_dtype(self.dtype)
    }

    pub fn cache(&self, pages: usize, longest: usize) -> Result<KvCache, CacheError> {
        self.cache_config(pages, longest).init(&self.cache_device)
    }

    /// Adds the chunks to the cache. Gives a row of logits for each scored token.
    pub fn step(&self, cache: &mut KvCache, chunks: &[Chunk<'_>]) -> Result<Tensor<2>, CacheError> {
        let step =
            cache.reserve(&chunks.iter().map(|chunk| (chunk.sequence, chunk.tokens.len())).collect::<Vec<_>>())?;
        let (mut tokens, mut rows) = (Vec::new(), Vec::new());
        for chunk in chunks {
            tokens.extend(chunk.tokens);
            rows.extend((tokens.len() - chunk.scored) as u32..tokens.len() as u32);
        }
        let [tokens, rows] =
            [tokens, rows].map(|values| Tensor::<1, Int>::from_data(values.as_slice(), &self.model_device));
        self.model.forward(tokens, rows, &step, &self.attentions)
    }

    /// Up to `count` tokens after each prompt. `choose` takes a token from each row of logits, and `report` sees all texts
    /// after every step. A text that ends leaves the batch, and frees its pages.
    pub fn generate(
        &self,
        prompts: &[Vec<u32>],
        count: usize,
        mut choose: impl FnMut(Tensor<2>) -> Outcome<Vec<u32>>,
        mut report: impl FnMut(&[Vec<u32>]) -> Outcome<()>,
    ) -> Outcome<Vec<Vec<u32>>> {
        let longest = self.longest(prompts, count)?;
        let pages = prompts.iter().map(|prompt| (prompt.len() + count).div_ceil(PAGE_SIZE)).sum();
        let (mut cache, mut texts) = (self.cache(pages, longest)?, vec![Vec::new(); prompts.len()]);
        let mut running: Vec<_> =
            prompts.iter().enumerate().map(|(text, prompt)| (text, cache.open(), prompt.clone())).collect();
        for _ in 0..count {
            if running.is_empty() {
                break;
            }
            let chunks: Vec<_> =
                running.iter().map(|(_, sequence, tokens)| Chunk { sequence: *sequence, tokens, scored: 1 }).collect();
            let next = choose(self.step(&mut cache, &chunks)?)?;
            for ((text, sequence, _), token) in std::mem::take(&mut running).into_iter().zip(next) {
                texts[text].push(token);
                match self.ends_text(token) {
                    true => cache.free(sequence)?,
                    false => running.push((text, sequence, vec![token])),
                }
            }
            report(&texts)?;
        }
        Ok(texts)
    }
}
