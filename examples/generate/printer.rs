//! Printing the texts of a batch as they grow, one after the other.

use super::generator::Outcome;
use std::io::Write;
use tokenizers::Tokenizer;

pub struct Printer<'a, W> {
    tokenizer: &'a Tokenizer,
    /// What each text starts with.
    starts: Vec<Vec<u32>>,
    prints_ids: bool,
    out: W,
    /// The text that is being printed, and how many of its bytes have been.
    current: usize,
    printed: usize,
}

impl<'a, W: Write> Printer<'a, W> {
    pub fn new(tokenizer: &'a Tokenizer, starts: Vec<Vec<u32>>, prints_ids: bool, out: W) -> Self {
        Self { tokenizer, starts, prints_ids, out, current: 0, printed: 0 }
    }

    /// Prints what is new in `texts`, up to the first that has not ended.
    pub fn update(&mut self, texts: &[Vec<u32>], has_ended: impl Fn(&[u32]) -> bool) -> Outcome<()> {
        while let Some(new) = texts.get(self.current) {
            // Some tokenizers drop a leading space, so the new tokens are not decoded alone.
            let tokens = [&self.starts[self.current][..], new].concat();
            let text = self.tokenizer.decode(&tokens, true).map_err(|error| error.to_string())?;
            // The next token may complete a character.
            let settled = if has_ended(new) { &text } else { text.trim_end_matches(char::REPLACEMENT_CHARACTER) };
            self.out.write_all(settled.as_bytes().get(self.printed..).unwrap_or_default())?;
            self.printed = self.printed.max(settled.len());
            if !has_ended(new) {
                break;
            }
            let ids = if self.prints_ids { format!("{new:?}\n") } else { String::new() };
            writeln!(self.out, "\n{ids}")?;
            (self.current, self.printed) = (self.current + 1, 0);
        }
        Ok(self.out.flush()?)
    }
}
