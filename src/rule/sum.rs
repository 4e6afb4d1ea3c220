//! Sums that are loops.

use super::{
    FloatExpr, IntExpr,
    trace::{Recording, record},
};
use crate::AttentionError;
use burn_flash_attention_kernels::rule::{Depends, Id, Leaf, Node};
use std::collections::BTreeSet;

/// The reference has no loops, and repeats a term's operations for each index.
const MAX_TERMS: usize = 4096;

/// The sum of `term` over the indices `0..count`, in that order. It is a loop in the kernels, so its operations count
/// once towards the limit of a rule, however many terms there are. `count` is compiled in.
///
/// A sum may use the result of another, but `term` may not start one.
///
/// ```
/// # use burn::tensor::{Device, Distribution, Tensor};
/// # use burn_flash_attention::{Attention, Score, lookup, sum};
/// # let random = |shape: [usize; 3]| Tensor::<3>::random(shape, Distribution::Default, &Device::flex());
/// // A second dot product, of a query's and a key's own 32 channels.
/// let (a, b) = (lookup(random([2, 10, 32])), lookup(random([2, 10, 32])));
/// let rule = Score::from_fn(|score, at| score + sum(32, |i| a.at((at.head, at.q, i)) * b.at((at.head, at.kv, i))));
/// # let x = random([2, 10, 8]).unsqueeze::<4>();
/// # assert_eq!(Attention::new().score(rule).forward(x.clone(), x.clone(), x).dims(), [1, 2, 10, 8]);
/// ```
pub fn sum(count: usize, term: impl FnOnce(IntExpr) -> FloatExpr) -> FloatExpr {
    let terms = count.min(MAX_TERMS) as u32;
    let term = term(record(|recording| {
        if count > MAX_TERMS {
            recording.builder.report(AttentionError::RuleTooLarge {
                what: "terms in one sum",
                count,
                limit: MAX_TERMS,
            });
        }
        if std::mem::replace(&mut recording.is_in_sum, true) {
            recording.builder.report(AttentionError::NestedSum);
        }
        recording.builder.add(Node::Leaf(Leaf::Index(terms)))
    }));
    record(|recording| {
        recording.is_in_sum = false;
        let term = recording.id(term);
        if has_foreign_index(recording, term, terms) {
            recording.builder.report(AttentionError::ForeignScalar);
        }
        recording.builder.add(if terms == 0 { Node::float(0.0) } else { Node::Sum(terms, term) })
    })
}

/// Whether `term` uses a scalar that was carried out of a sum of another length.
fn has_foreign_index(recording: &Recording, term: Id, terms: u32) -> bool {
    let (graph, mut inside) = (recording.builder.graph(), BTreeSet::from([term]));
    // A node's operands come before it, so none is visited twice.
    while let Some(id) = inside.pop_last() {
        match graph.node(id) {
            &Node::Leaf(Leaf::Index(count)) if count != terms => return true,
            node if graph.depends(id).on(Depends::INDEX) => inside.extend(node.operands()),
            _ => (),
        }
    }
    false
}
