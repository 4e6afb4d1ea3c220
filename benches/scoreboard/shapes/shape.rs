//! A case of the `models` and `random` suites. Its text is a line of `models.csv`, which is what `shapes.py` gets too.

use burn::tensor::DType;
use clap::ValueEnum;
use std::{fmt, str::FromStr};

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum Kind {
    /// Both passes of a batch.
    Train,
    /// Both passes of a pack, whose sequences have a half, once and one and a half times the lengths in turn.
    Pack,
    /// The forward pass of a batch.
    Infer,
    /// The forward pass over a cache in pages of 64.
    Cache,
    /// The same, where the values are the first channels of the keys.
    Latent,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum Rule {
    None,
    Causal,
    /// The last 256 keys.
    Window,
    /// A tensor that hides up to half the keys of each batch entry.
    Padding,
    /// A tensor for each head, which the batch shares.
    Bias,
    LearnedBias,
    /// 13 x 13 neighbours in an image that is 128 wide.
    Natten,
    /// Each head picks a sixteenth of the blocks of 128 x 128, anew at each call.
    Blocks,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum Float {
    Bf16,
    F16,
    F32,
}

#[derive(Debug, Clone)]
pub struct Shape {
    pub name: String,
    pub kind: Kind,
    pub batch: usize,
    /// Of q, and of k and v.
    pub heads: [usize; 2],
    /// Queries and keys.
    pub lengths: [usize; 2],
    /// Of a key and of a value.
    pub sizes: [usize; 2],
    pub float: Float,
    pub rule: Rule,
}

pub fn word(value: impl ValueEnum) -> String {
    value.to_possible_value().expect("none is skipped").get_name().to_owned()
}

impl Shape {
    pub fn dtype(&self) -> DType {
        match self.float {
            Float::Bf16 => DType::BF16,
            Float::F16 => DType::F16,
            Float::F32 => DType::F32,
        }
    }

    pub fn passes(&self) -> &'static [&'static str] {
        if matches!(self.kind, Kind::Train | Kind::Pack) { &["fwd", "bwd"] } else { &["fwd"] }
    }

    /// The operations of the forward pass of a batch or a cache, under no mask or a causal one.
    pub fn flops(&self) -> f64 {
        let [queries, keys] = self.lengths;
        let hidden = if self.rule == Rule::Causal { queries * (queries - 1) / 2 } else { 0 };
        (2 * self.batch * self.heads[0] * (queries * keys - hidden) * (self.sizes[0] + self.sizes[1])) as f64
    }

    /// Where each sequence of a pack starts, and where the last ends.
    pub fn offsets(&self) -> Vec<usize> {
        let ends = (0..self.batch).scan(0, |end, sequence| {
            *end += (self.lengths[0] * [2, 1, 3][sequence % 3]).div_ceil(2);
            Some(*end)
        });
        [0].into_iter().chain(ends).collect()
    }
}

impl FromStr for Shape {
    type Err = String;

    fn from_str(line: &str) -> Result<Self, String> {
        let [name, kind, ref numbers @ .., float, rule] = line.split(',').collect::<Vec<_>>()[..] else {
            return Err(format!("`{line}` is not a line of models.csv"));
        };
        let numbers: Option<Vec<usize>> =
            numbers.iter().map(|text| text.parse().ok().filter(|&size| size > 0)).collect();
        let Some(&[batch, heads, key_heads, queries, keys, size, value_size]) = numbers.as_deref() else {
            return Err(format!("`{line}` needs seven positive sizes"));
        };
        Ok(Self {
            name: name.into(),
            kind: ValueEnum::from_str(kind, false)?,
            batch,
            heads: [heads, key_heads],
            lengths: [queries, keys],
            sizes: [size, value_size],
            float: ValueEnum::from_str(float, false)?,
            rule: ValueEnum::from_str(rule, false)?,
        })
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{},{},{}", self.name, word(self.kind), self.batch)?;
        [self.heads, self.lengths, self.sizes].iter().try_for_each(|[first, second]| write!(f, ",{first},{second}"))?;
        write!(f, ",{},{}", word(self.float), word(self.rule))
    }
}
