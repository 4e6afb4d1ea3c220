//! Attention by its definition, on the host. It shares no code with the crate: a rule is an ordinary
//! function here, and is differentiated by finite differences.
//!
//! Everything is computed twice, in f64 and as unfused attention in the case's type would, whose
//! error is the yardstick for the kernels'.

use super::{
    Array, Case, Pack, Results,
    accuracy::Truth,
    array::{round, round_operand},
};
use burn::tensor::DType;
use burn_flash_attention::Precision;
use std::cell::RefCell;

/// The place of a score.
#[derive(Debug, Clone, Copy)]
pub struct At {
    pub batch: i32,
    pub head: i32,
    pub q: i32,
    pub position: i32,
    pub kv: i32,
    pub distance: i32,
    pub q_token: i32,
    pub kv_token: i32,
}

/// A learned array, and an element of it.
type Element = (usize, usize);

/// How a score rule reads the case's learned arrays.
pub struct Reader<'a> {
    arrays: &'a [Array],
    nudge: Option<(Element, f64)>,
    seen: RefCell<Vec<Element>>,
    arithmetic: Arithmetic,
}

impl Reader<'_> {
    /// A value on the way through a long rule, which unfused attention would round too.
    pub fn step(&self, value: f64) -> f64 {
        self.arithmetic.step(value)
    }

    /// Indices are clamped.
    pub fn at(&self, array: usize, indices: &[i32]) -> f64 {
        let source = &self.arrays[array];
        let axes = indices.iter().zip(&source.shape);
        let flat = axes.fold(0, |flat, (&index, &size)| flat * size + index.clamp(0, size as i32 - 1) as usize);
        let mut seen = self.seen.borrow_mut();
        if !seen.contains(&(array, flat)) {
            seen.push((array, flat));
        }
        source.values[flat] + self.nudge.filter(|(element, _)| *element == (array, flat)).map_or(0.0, |(_, step)| step)
    }
}

type Rewrite<'a> = Box<dyn Fn(f64, At, &Reader<'_>) -> f64 + 'a>;

/// What an attention's settings should come to.
pub struct Meaning<'a> {
    keep: Box<dyn Fn(At) -> bool + 'a>,
    score: Option<Rewrite<'a>>,
    /// The learned array that holds them.
    sinks: Option<usize>,
    /// The factor on each weight, `[batch, heads, queries, keys]`.
    dropout: Option<&'a Array>,
    /// The sequences, if the only batch entry holds several.
    pack: Option<&'a Pack>,
}

impl<'a> Meaning<'a> {
    pub fn keeping(keep: impl Fn(At) -> bool + 'a) -> Self {
        Self { keep: Box::new(keep), score: None, sinks: None, dropout: None, pack: None }
    }

    pub fn full() -> Self {
        Self::keeping(|_| true)
    }

    pub fn causal() -> Self {
        Self::keeping(|at| at.distance >= 0)
    }

    pub fn scoring(self, score: impl Fn(f64, At, &Reader<'_>) -> f64 + 'a) -> Self {
        Self { score: Some(Box::new(score)), ..self }
    }

    pub fn with_sinks(self, array: usize) -> Self {
        Self { sinks: Some(array), ..self }
    }

    pub fn with_dropout(self, factors: &'a Array) -> Self {
        Self { dropout: Some(factors), ..self }
    }

    pub fn within(self, pack: &'a Pack) -> Self {
        Self { pack: Some(pack), ..self }
    }

    /// The rule's result, its derivative to the score, and those to the elements that it read.
    fn rewrite(
        &self,
        scaled: f64,
        at: At,
        arrays: &[Array],
        arithmetic: Arithmetic,
    ) -> (f64, f64, Vec<(Element, f64)>) {
        let Some(rule) = &self.score else { return (scaled, 1.0, Vec::new()) };
        let reader = |nudge| Reader { arrays, nudge, seen: RefCell::default(), arithmetic: Arithmetic(DType::F64) };
        let plain = Reader { arithmetic, ..reader(None) };
        let value = rule(scaled, at, &plain);
        let to_element = |element| (element, slope_at_zero(|step| rule(scaled, at, &reader(Some((element, step))))));
        let to_elements = plain.seen.take().into_iter().map(to_element).collect();
        (value, slope_at_zero(|step| rule(scaled + step, at, &reader(None))), to_elements)
    }
}

/// A central difference. Across a kink, as `max` has, that would mix two slopes, so then the step shrinks.
fn slope_at_zero(of: impl Fn(f64) -> f64) -> f64 {
    let centre = of(0.0);
    let sides = |step: f64| [(centre - of(-step)) / step, (of(step) - centre) / step];
    let is_smooth = |[left, right]: &[f64; 2]| (left - right).abs() <= 1e-3 * (1.0 + left.abs());
    let [left, right] = [1e-6, 1e-7, 1e-8, 1e-9].into_iter().map(sides).find(is_smooth).unwrap_or_else(|| sides(1e-6));
    (left + right) / 2.0
}

/// Tensors are stored in one type, and products are summed in f32 unless that is f64.
#[derive(Clone, Copy)]
struct Arithmetic(DType);

impl Arithmetic {
    fn store(self, value: f64) -> f64 {
        round(value, self.0)
    }

    /// The result of one operation on the way.
    fn step(self, value: f64) -> f64 {
        if self.0 == DType::F64 { value } else { round(value, DType::F32) }
    }

    fn add(self, sum: f64, term: f64) -> f64 {
        self.step(sum + self.step(term))
    }

    fn exp(self, exponent: f64) -> f64 {
        self.step(self.step(exponent).exp())
    }

    /// This and the next spell out `add` for each type, because the suite spends most of its time in them.
    fn dot(self, a: &[f64], b: &[f64]) -> f64 {
        let terms = a.iter().zip(b).map(|(a, b)| a * b);
        match self.0 {
            DType::F64 => terms.sum(),
            _ => self.store(terms.map(|term| term as f32).sum::<f32>().into()),
        }
    }

    fn add_scaled(self, sums: &mut [f64], factor: f64, row: &[f64]) {
        let pairs = sums.iter_mut().zip(row);
        match self.0 {
            DType::F64 => pairs.for_each(|(sum, value)| *sum += factor * value),
            _ => pairs.for_each(|(sum, value)| *sum = (*sum as f32 + (factor * value) as f32).into()),
        }
    }
}

/// One of the two computations.
struct Pass<'a> {
    case: &'a Case,
    meaning: &'a Meaning<'a>,
    arithmetic: Arithmetic,
    /// Of the weights and their gradients, on their way into a product. `case` is already rounded.
    rounding: Precision,
    results: Results,
}

impl Pass<'_> {
    /// Adds one query to the results. Gives what it adds to the learned arrays' gradients, with the
    /// rounding of each add.
    fn row(&mut self, row: [usize; 3]) -> Vec<(Element, f64)> {
        let (case, meaning, maths, results) = (self.case, self.meaning, self.arithmetic, &mut self.results);
        let ([batch, head, query], [_, heads, queries, size], [_, key_heads, keys, _]) =
            (row, case.q.dims(), case.k.dims());
        let of_key = |key: usize| [batch, head / (heads / key_heads), key];
        let scale = case.scale.unwrap_or(1.0 / (size as f64).sqrt());
        let (q, incoming) = (case.q.part(&row), case.out_gradient.part(&row));

        let mut pairs = Vec::new();
        let sequence = meaning.pack.map_or(Some((batch, 0..queries, 0..keys)), |pack| pack.sequence_of(query));
        let Some((number, queries, keys)) = sequence else { return Vec::new() };
        for key in keys.clone() {
            let [batch, head, own, kv, q_token, kv_token] =
                [number, head, query - queries.start, key - keys.start, query, key].map(|index| index as i32);
            let distance = own + keys.len() as i32 - queries.len() as i32 - kv;
            let at = At { batch, head, q: own, position: kv + distance, kv, distance, q_token, kv_token };
            if (meaning.keep)(at) {
                // Scaled first: the bare product may overflow a 16-bit type.
                let product = Arithmetic(if maths.0 == DType::F64 { maths.0 } else { DType::F32 });
                let scaled = maths.store(product.dot(q, case.k.part(&of_key(key))) * scale);
                let (score, slope, reads) = meaning.rewrite(scaled, at, &case.learned, maths);
                if score != f64::NEG_INFINITY {
                    pairs.push((key, maths.store(score), slope, reads));
                }
            }
        }
        let sink = meaning.sinks.map(|array| (array, head.min(case.learned[array].values.len() - 1)));
        let sink_logit = sink.map_or(f64::NEG_INFINITY, |(array, head)| case.learned[array].values[head]);
        let logits = || pairs.iter().map(|pair| pair.1).chain([sink_logit]);
        let top = logits().fold(f64::NEG_INFINITY, f64::max);
        if top == f64::NEG_INFINITY {
            return Vec::new();
        }
        let total = logits().fold(0.0, |sum, logit| maths.add(sum, maths.exp(logit - top)));
        results.lse.part_mut(&row)[0] = top + maths.step(total.ln());
        let weights: Vec<f64> = logits().map(|logit| maths.store(maths.exp(logit - top) / total)).collect();
        let dropped =
            |key: usize, value: f64| meaning.dropout.map_or(value, |all| maths.store(value * all.part(&row)[key]));
        let to_weight = |key: usize| dropped(key, maths.dot(incoming, case.v.part(&of_key(key))));
        let to_weights: Vec<f64> = pairs.iter().map(|pair| to_weight(pair.0)).collect();
        let mean = weights.iter().zip(&to_weights).fold(0.0, |sum, (weight, to)| maths.add(sum, weight * to));
        let mean = mean - case.lse_gradient.as_ref().map_or(0.0, |gradient| gradient.part(&row)[0]);

        let mut terms: Vec<_> =
            sink.map(|sink| (sink, maths.store(-weights[pairs.len()] * mean))).into_iter().collect();
        for (((key, _, slope, reads), weight), to_weight) in pairs.into_iter().zip(weights).zip(to_weights) {
            let to_score = maths.store(weight * maths.step(to_weight - mean));
            let (key, weight) = (of_key(key), round_operand(dropped(key, weight), self.rounding));
            let to_product = maths.step(round_operand(maths.store(to_score * slope), self.rounding) * scale);
            maths.add_scaled(results.out.part_mut(&row), weight, case.v.part(&key));
            maths.add_scaled(results.v.part_mut(&key), weight, incoming);
            maths.add_scaled(results.q.part_mut(&row), to_product, case.k.part(&key));
            maths.add_scaled(results.k.part_mut(&key), to_product, q);
            terms.extend(reads.into_iter().map(|(element, slope)| (element, to_score * slope)));
        }
        for ((array, flat), term) in &mut terms {
            let sum = &mut results.learned[*array].values[*flat];
            let before = *sum;
            *sum = maths.add(before, *term);
            *term = *sum - before;
        }
        terms
    }
}

/// The error to be expected of a score, and so of a log-sum-exp, of which there may be just one: each
/// of a dot product's sums rounds a value of about the size of the result.
fn score_error(case: &Case) -> f64 {
    let size = case.q.shape[3] as f64;
    let typical = |array: &Array| {
        let finite = || array.values.iter().filter(|value| value.is_finite());
        (finite().map(|value| value * value).sum::<f64>() / finite().count().max(1) as f64).sqrt()
    };
    let score = typical(&case.q) * typical(&case.k) * size.sqrt() * case.scale.unwrap_or(size.sqrt().recip()).abs();
    score * size.sqrt() * f64::from(f32::EPSILON) / 4.0
}

/// The true results, in the order of [`Results::named`].
pub fn solve(case: &Case, meaning: &Meaning<'_>, rounding: Precision) -> Vec<Truth> {
    let zeros = |like: &Array| Array::full(&like.shape, 0.0);
    let [batch, heads, queries, _] = case.q.dims();
    let blank = Results {
        out: zeros(&case.out_gradient),
        lse: Array::full(&[batch, heads, queries], f64::NEG_INFINITY),
        q: zeros(&case.q),
        k: zeros(&case.k),
        v: zeros(&case.v),
        learned: case.learned.iter().map(zeros).collect(),
        rounding,
    };
    let operands = [&case.q, &case.k, &case.v, &case.out_gradient];
    let [q, k, v, out_gradient] = operands.map(|array| array.map(|value| round_operand(value, rounding)));
    let rounded = Case { q, k, v, out_gradient, ..case.clone() };
    let [mut exact, mut unfused] =
        [(case, DType::F64, Precision::Exact), (&rounded, case.dtype, rounding)].map(|(case, dtype, rounding)| Pass {
            case,
            meaning,
            arithmetic: Arithmetic(dtype),
            rounding,
            results: blank.clone(),
        });

    // A learned array may have a single element, whose errors can cancel by luck. Their root sum of
    // squares is the error to be expected of that sum.
    let mut squares = blank.learned;
    for flat in 0..batch * heads * queries {
        let row = [flat / queries / heads, flat / queries % heads, flat % queries];
        for ((element, exact), (other, rounded)) in exact.row(row).into_iter().zip(unfused.row(row)) {
            if element == other {
                squares[element.0].values[element.1] += (exact - rounded).powi(2);
            }
        }
    }
    let learned = squares.iter().map(|squares| squares.largest().sqrt());
    let expected = [0.0, score_error(case), 0.0, 0.0, 0.0].into_iter().chain(learned);
    let pairs = exact.results.named().zip(unfused.results.named());
    pairs
        .zip(expected)
        .map(|(((name, exact), (_, unfused)), expected)| {
            let dtype = name.dtype(case.dtype);
            Truth::new(name, exact.clone(), &unfused.rounded(dtype), expected, dtype)
        })
        .collect()
}
