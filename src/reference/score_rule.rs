//! Applying a score rule so that gradients flow only through the values that count.
//!
//! A rule need not be finite at a pair that has no weight, in the branch that a choice does not take, or behind a
//! slope of zero. Burn's autodiff would multiply a zero by the NaN there, so each operation cuts off its operands'
//! gradients wherever its own result is unused.

use super::{
    evaluator::{Evaluator, Values, aligned},
    softmax::origin,
};
use burn::tensor::{Bool, Tensor};
use burn_flash_attention_kernels::rule::{Binary, Id, Node, Unary};
use std::collections::HashMap;

type Places = Tensor<4, Bool>;

impl Evaluator<'_> {
    /// The score rule `root`, applied to `scores`.
    pub fn rewrite(&mut self, root: Id, scores: Tensor<4>, hidden: Places) -> Tensor<4> {
        self.scores = Some(scores.clone());
        if self.float(root).is_autodiff() {
            let order = self.program.rule.graph.reachable([root]);
            let results = self.float(root).detach().expand(hidden.dims()).mask_fill(hidden.clone(), f64::NEG_INFINITY);
            let is_weightless = (results.clone() - origin(results.max_dim(3))).exp().equal_elem(0.0);
            let used = self.used_places(&order, hidden.bool_or(is_weightless).bool_not());
            for id in order.into_iter().filter(|id| used.contains_key(id)) {
                self.compute_again(id, used[&id].clone().bool_not());
            }
        }
        // A rule that ignores the score still owes q and k their zero gradients.
        let everywhere = Places::full(scores.dims(), true, &scores.device());
        self.float(root) + scores.mask_fill(everywhere, 0.0)
    }

    /// Where each float node bears on the last one of `order`, at the `visible` pairs.
    fn used_places(&mut self, order: &[Id], visible: Places) -> HashMap<Id, Places> {
        let mut used = HashMap::from([(order[order.len() - 1], visible)]);
        for id in order.iter().rev() {
            let Some(own) = used.get(id).cloned() else { continue };
            for (source, taken) in self.sources(*id) {
                let here = taken.into_iter().fold(own.clone(), |own, taken| taken.expand(own.dims()).bool_and(own));
                let anywhere = used.remove(&source).into_iter().fold(here, Places::bool_or);
                used.insert(source, anywhere);
            }
        }
        used
    }

    /// The operands that a float node passes a gradient to, and where, if not everywhere.
    fn sources(&mut self, id: Id) -> Vec<(Id, Option<Places>)> {
        let choice = |takes_a: Places, a, b| vec![(a, Some(takes_a.clone())), (b, Some(takes_a.bool_not()))];
        match *self.program.rule.graph.node(id) {
            Node::Unary(Unary::Detach | Unary::Floor | Unary::ToFloat, _) => Vec::new(),
            Node::Unary(Unary::Abs, a) => vec![(a, Some(self.nonzero(a)))],
            Node::Unary(_, a) => vec![(a, None)],
            Node::Binary(op @ (Binary::Min | Binary::Max | Binary::ClampMin | Binary::ClampMax), a, b) => {
                choice(self.takes_second(op, a, b), b, a)
            }
            Node::Binary(Binary::Mul, a, b) => vec![(a, Some(self.nonzero(b))), (b, Some(self.nonzero(a)))],
            Node::Binary(Binary::Div, a, b) => vec![(a, None), (b, Some(self.nonzero(a)))],
            Node::Binary(Binary::Pow, a, b) => {
                let (base, exponent) = aligned(self.float(a), self.float(b));
                let is_flat =
                    base.equal_elem(0.0).bool_and(exponent.clone().greater_elem(1.0)).bool_or(exponent.equal_elem(0.0));
                vec![(a, Some(is_flat.bool_not())), (b, Some(self.nonzero(id)))]
            }
            Node::Binary(_, a, b) => vec![(a, None), (b, None)],
            Node::Select(when, a, b) => choice(self.condition(when), a, b),
            _ => Vec::new(),
        }
    }

    fn nonzero(&mut self, id: Id) -> Places {
        self.float(id).equal_elem(0.0).bool_not()
    }

    fn compute_again(&mut self, id: Id, unused: Places) {
        let sources = self.sources(id);
        if sources.is_empty() {
            return;
        }
        let operands: Vec<_> = sources.iter().map(|&(source, _)| (source, self.float(source))).collect();
        // One node may be both operands of a choice, which then passes it a gradient everywhere.
        let is_choice_of_one = matches!(sources[..], [(a, _), (b, _)] if a == b)
            && !matches!(self.program.rule.graph.node(id), Node::Binary(Binary::Mul, ..));
        for ((source, values), (_, taken)) in
            operands.iter().zip(sources).filter(|((_, values), _)| values.is_autodiff())
        {
            let left_out = taken.filter(|_| !is_choice_of_one).map(|taken| taken.bool_not().expand(unused.dims()));
            let unused = left_out.into_iter().fold(unused.clone(), Places::bool_or);
            let values = values.clone().expand(unused.dims());
            self.known.insert(*source, Values::Float(values.clone().mask_where(unused, values.without_autodiff())));
        }
        let values = self.compute(id);
        self.known.extend(operands.into_iter().map(|(source, values)| (source, Values::Float(values))));
        self.known.insert(id, values);
    }
}
