//! Greedy decoding of a batch of prompts.

use super::{checkpoint::Checkpoint, config::LlamaConfig, llama::Llama};
use burn::tensor::{DType, Device, Int, Tensor};
use burn_flash_attention::{Attention, KvCacheConfig, Mask, Precision};
use std::error::Error;

const PAGE_SIZE: usize = 16;

pub struct Generator {
    model: Llama,
    config: LlamaConfig,
    dtype: DType,
    model_device: Device,
    /// The attention runs where its cache is.
    cache_device: Device,
}

impl Generator {
    pub fn load(
        checkpoint: &Checkpoint,
        dtype: DType,
        [model_device, cache_device]: [Device; 2],
    ) -> Result<Self, String> {
        let config = LlamaConfig::parse(checkpoint.json("config.json")?)?;
        Ok(Self {
            model: Llama::load(checkpoint, &config, dtype, &model_device)?,
            config,
            dtype,
            model_device,
            cache_device,
        })
    }

    /// Up to `count` tokens after each prompt. A text that ends leaves the batch, and frees its pages.
    pub fn generate(&self, prompts: &[Vec<u32>], count: usize) -> Result<Vec<Vec<u32>>, Box<dyn Error>> {
        let config = &self.config;
        let longest = prompts.iter().map(Vec::len).max().unwrap_or(0).saturating_add(count);
        if prompts.iter().any(Vec::is_empty) {
            return Err("a prompt has no tokens".into());
        }
        if longest > config.max_position_embeddings {
            return Err(format!(
                "a text would have {longest} tokens, but the model knows {} positions",
                config.max_position_embeddings
            )
            .into());
        }
        let pages = prompts.iter().map(|prompt| (prompt.len() + count).div_ceil(PAGE_SIZE)).sum();
        let mut cache = KvCacheConfig::new(config.num_hidden_layers, config.key_heads(), config.head_size(), pages)
            .with_page_size(PAGE_SIZE)
            .with_max_length(Some(longest))
            .with_dtype(self.dtype)
            .init(&self.cache_device)?;
        // With TF32, a near tie between two tokens could fall the other way than in Hugging Face's f32.
        let attention =
            Attention::new().mask(config.window().map_or(Mask::causal(), Mask::last_keys)).precision(Precision::Exact);

        let mut texts = vec![Vec::new(); prompts.len()];
        let mut running: Vec<_> =
            prompts.iter().enumerate().map(|(text, prompt)| (text, cache.open(), prompt.clone())).collect();
        for _ in 0..count {
            if running.is_empty() {
                break;
            }
            let step =
                cache.reserve(&running.iter().map(|(_, sequence, new)| (*sequence, new.len())).collect::<Vec<_>>())?;
            let (mut tokens, mut last_rows) = (Vec::new(), Vec::new());
            for (.., new) in &running {
                tokens.extend(new);
                last_rows.push(tokens.len() as u32 - 1);
            }
            let [tokens, last_rows] =
                [tokens, last_rows].map(|values| Tensor::<1, Int>::from_data(values.as_slice(), &self.model_device));
            let next = self.model.forward(tokens, last_rows, &step, &attention)?.argmax(1).try_into_data()?;
            for ((text, sequence, _), token) in std::mem::take(&mut running).into_iter().zip(next.iter::<u32>()) {
                texts[text].push(token);
                match config.ends_text(token) {
                    true => cache.free(sequence)?,
                    false => running.push((text, sequence, vec![token])),
                }
            }
        }
        Ok(texts)
    }
}
