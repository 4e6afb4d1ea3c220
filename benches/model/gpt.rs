//! A model of GPT-2 small's size, with this crate's encoder or with Burn's.

use burn::{
    module::Module,
    nn::{
        Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, attention::generate_autoregressive_mask,
        loss::CrossEntropyLossConfig, transformer as burns,
    },
    optim::{AdamWConfig, GradientsParams},
    tensor::{Device, Distribution, Int, Tensor},
};
use burn_flash_attention::{Attention, Mask, linear, nn as fused};

const VOCABULARY: usize = 50_304;
const WIDTH: usize = 768;

#[derive(Module, Debug)]
#[allow(clippy::large_enum_variant)] // there is only ever one
enum Encoder {
    Fused(fused::TransformerEncoder),
    Burns(burns::TransformerEncoder),
}

#[derive(Module, Debug)]
struct Gpt {
    tokens: Embedding,
    positions: Embedding,
    encoder: Encoder,
    norm: LayerNorm,
}

impl Gpt {
    fn new(is_fused: bool, length: usize, device: &Device) -> Self {
        let encoder = burns::TransformerEncoderConfig::new(WIDTH, 4 * WIDTH, 12, 12)
            .with_norm_first(true)
            .with_dropout(0.0)
            .init(device);
        Self {
            tokens: EmbeddingConfig::new(VOCABULARY, WIDTH).init(device),
            positions: EmbeddingConfig::new(length, WIDTH).init(device),
            encoder: if is_fused { Encoder::Fused(encoder.into()) } else { Encoder::Burns(encoder) },
            norm: LayerNormConfig::new(WIDTH).init(device),
        }
    }

    fn logits(&self, tokens: Tensor<2, Int>) -> Tensor<2> {
        let ([batch, length], device) = (tokens.dims(), tokens.device());
        let x = self.tokens.forward(tokens) + self.positions.weight.val().unsqueeze();
        let x = match &self.encoder {
            Encoder::Fused(encoder) => {
                encoder.forward(fused::TransformerEncoderInput::new(x).attention(Attention::new().mask(Mask::causal())))
            }
            Encoder::Burns(encoder) => encoder.forward(
                burns::TransformerEncoderInput::new(x).mask_attn(generate_autoregressive_mask(batch, length, &device)),
            ),
        };
        let (x, head) = ((self.norm.forward(x) / WIDTH as f64).flatten(0, 1), self.tokens.weight.val().transpose());
        if matches!(self.encoder, Encoder::Fused(_)) { linear(x, head, None) } else { x.matmul(head) }
    }
}

/// One AdamW step on the same random tokens each time.
pub fn trainer(is_fused: bool, [batch, length]: [usize; 2], device: &Device) -> crate::Step {
    let device = device.clone().autodiff();
    let (mut model, mut optimizer) = (Some(Gpt::new(is_fused, length, &device)), AdamWConfig::new().init());
    let tokens = Tensor::<2, Int>::random([batch, length], Distribution::Uniform(0.0, 50_000.0), &device);
    Box::new(move || {
        let gpt = model.take().expect("each step puts it back");
        let loss = CrossEntropyLossConfig::new()
            .init(&device)
            .forward(gpt.logits(tokens.clone()), tokens.clone().flatten(0, 1));
        let gradients = GradientsParams::from_grads(loss.backward(), &gpt);
        model = Some(optimizer.step(1e-4, gpt, gradients));
        let loss: f32 = loss.try_into_scalar().map_err(|error| error.to_string())?;
        if loss.is_finite() { Ok(()) } else { Err(format!("the loss is {loss}").into()) }
    })
}
