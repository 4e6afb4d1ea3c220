//! The cases of the benchmark. `peers.py` builds the same ones from their names.

use crate::report::Line;
use burn::tensor::{DType, Device, Int, Tensor};
use burn_flash_attention::{Attention, Mask, Score};

pub const DOCUMENTS: [usize; 7] = [300, 1748, 700, 2372, 72, 1000, 2000];
pub const FLEX_SHAPE: [usize; 4] = [2, 16, 8192, 128];

/// Builds an attention for the first batch entries and heads of a case, given how many of each.
type Build = Box<dyn Fn(usize, usize, &Device) -> Attention>;

pub struct Case {
    pub name: String,
    /// Of q, k and v alike.
    pub shape: [usize; 4],
    pub dtype: DType,
    /// Forward is timed on an autodiff device, where dropout applies.
    pub is_training: bool,
    /// The visible pairs of one head, with causal counted as half.
    pairs: usize,
    pub attention: Build,
}

impl Case {
    pub fn line(&self) -> Line {
        let [batch, heads, _, size] = self.shape;
        Line { name: self.name.clone(), work: (4 * batch * heads * size * self.pairs) as f64 }
    }
}

/// The same number of tokens and of channels at every size.
pub fn dense_shape(size: usize, length: usize) -> [usize; 4] {
    [16384 / length, 2048 / size, length, size]
}

fn dense_case(size: usize, length: usize, causal: bool) -> Case {
    Case {
        name: format!("d{size}-s{length}-{}", if causal { "causal" } else { "full" }),
        shape: dense_shape(size, length),
        dtype: DType::BF16,
        is_training: false,
        pairs: length * length / if causal { 2 } else { 1 },
        attention: Box::new(move |_, _, _| if causal { masked(Mask::causal()) } else { Attention::new() }),
    }
}

fn masked(mask: Mask) -> Attention {
    Attention::new().mask(mask)
}

pub fn dense() -> Vec<Case> {
    let mut cases = Vec::new();
    for size in [64, 128, 256] {
        for length in [1024, 4096, 16384] {
            cases.extend([false, true].map(|causal| dense_case(size, length, causal)));
        }
    }
    cases
}

pub fn options() -> Vec<Case> {
    let with = |size, option: &str| {
        let case = dense_case(size, 4096, true);
        Case { name: format!("{}-{option}", case.name), ..case }
    };
    let dropout = Box::new(|_, _, _: &Device| masked(Mask::causal()).dropout(0.1));
    vec![
        Case { dtype: DType::F32, ..with(64, "f32") },
        Case { dtype: DType::F32, ..with(128, "f32") },
        Case { is_training: true, attention: dropout, ..with(128, "dropout") },
    ]
}

pub fn document_ids(batch: usize, device: &Device) -> Tensor<2, Int> {
    let ids: Vec<i32> = DOCUMENTS.iter().zip(0..).flat_map(|(&length, id)| std::iter::repeat_n(id, length)).collect();
    Tensor::<1, Int>::from_data(ids.repeat(batch).as_slice(), device).reshape([batch, ids.len()])
}

fn alibi(heads: usize, device: &Device) -> Score {
    let slopes: Vec<f32> = (1..=heads).map(|head| (-8.0 * head as f32 / FLEX_SHAPE[1] as f32).exp2()).collect();
    Score::alibi(Tensor::from_data(slopes.as_slice(), device))
}

pub fn flex() -> Vec<Case> {
    let length = FLEX_SHAPE[2];
    let half = length * length / 2;
    let case = |name: &str, pairs, attention: fn(usize, usize, &Device) -> Attention| Case {
        name: name.into(),
        shape: FLEX_SHAPE,
        dtype: DType::BF16,
        is_training: false,
        pairs,
        attention: Box::new(attention),
    };
    vec![
        case("full", length * length, |_, _, _| Attention::new()),
        case("causal", half, |_, _, _| masked(Mask::causal())),
        case("window1024", length * 1024 - 1024 * 1024 / 2, |_, _, _| masked(Mask::last_keys(1024))),
        case("documents", DOCUMENTS.iter().map(|length| length * length / 2).sum(), |batch, _, device| {
            masked(Mask::causal() & Mask::documents(document_ids(batch, device)))
        }),
        case("prefix2048", half + 2048 * 2048 / 2, |_, _, _| {
            masked(Mask::keep(|at| at.distance.ge(0) | at.kv.lt(2048)))
        }),
        case("alibi", half, |_, heads, device| masked(Mask::causal()).score(alibi(heads, device))),
        case("softcap", half, |_, _, _| masked(Mask::causal()).score(Score::softcap(50.0))),
    ]
}
