//! Drawing tokens from logits.

use super::generator::Outcome;
use burn::tensor::Tensor;
use rand::{
    SeedableRng,
    distr::{Distribution, weighted::WeightedIndex},
    rngs::StdRng,
};

pub struct Sampler {
    temperature: f64,
    top_p: f64,
    random: StdRng,
}

impl Sampler {
    pub fn new(temperature: f64, top_p: f64, seed: u64) -> Result<Self, String> {
        if !(temperature > 0.0 && temperature.is_finite()) {
            return Err(format!(
                "the temperature is {temperature}; pass a positive one, or none for the likeliest tokens"
            ));
        }
        if !(top_p > 0.0 && top_p <= 1.0) {
            return Err(format!("top-p is {top_p}; pass a probability above 0 and up to 1"));
        }
        Ok(Self { temperature, top_p, random: StdRng::seed_from_u64(seed) })
    }

    /// A token for each row.
    pub fn draw(&mut self, logits: Tensor<2>) -> Outcome<Vec<u32>> {
        let vocabulary = logits.dims()[1];
        let logits: Vec<f64> = logits.try_into_data()?.iter().collect();
        logits.chunks(vocabulary).map(|row| self.draw_one(row)).collect()
    }

    /// Among the fewest likeliest tokens that together have `top_p`.
    fn draw_one(&mut self, logits: &[f64]) -> Outcome<u32> {
        let mut tokens: Vec<usize> = (0..logits.len()).collect();
        tokens.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        let weight = |&token: &usize| ((logits[token] - logits[tokens[0]]) / self.temperature).exp();
        let mut left = self.top_p * tokens.iter().map(weight).sum::<f64>();
        let kept = tokens.iter().map(weight).take_while(|weight| {
            let is_needed = left > 0.0;
            left -= weight;
            is_needed
        });
        let choice = WeightedIndex::new(kept).map_err(|_| "the model's logits are not finite")?;
        Ok(tokens[choice.sample(&mut self.random)] as u32)
    }
}
