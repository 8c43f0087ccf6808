//! The most recent lines of one writer, with their line numbers in the log.

use std::ops::Range;

#[derive(Clone, Default)]
pub struct Window {
    /// Lines, each ended by a newline.
    pub text: Vec<u8>,
    /// Where each line starts in `text`, and its number in the log.
    lines: Vec<(usize, u64)>,
}

impl Window {
    pub fn push(&mut self, number: u64, line: &[u8]) {
        self.lines.push((self.text.len(), number));
        self.text.extend_from_slice(line);
        self.text.push(b'\n');
    }

    pub fn drop_front(&mut self, length: usize) {
        self.text.drain(..length);
        self.lines.drain(..self.line_index(length));
        self.lines.iter_mut().for_each(|(start, _)| *start = start.saturating_sub(length));
    }

    /// The line number and the column of the byte `at`.
    pub fn position(&self, at: usize) -> (u64, usize) {
        let (start, number) = self.lines[self.line_index(at)];
        (number, at - start)
    }

    pub fn line_around(&self, at: usize) -> Range<usize> {
        let index = self.line_index(at);
        self.lines[index].0..self.lines.get(index + 1).map_or(self.text.len(), |next| next.0) - 1
    }

    fn line_index(&self, at: usize) -> usize {
        self.lines.partition_point(|&(start, _)| start <= at) - 1
    }
}
