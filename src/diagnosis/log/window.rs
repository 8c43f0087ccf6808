//! The latest text of one writer, and the search of it for known messages.

use std::ops::Range;

use super::Log;
use super::messages::INDEX;
use super::recognise::Text;

/// Bytes gathered before a search, and kept on each side of the searched part for context.
const BATCH: usize = 24 << 10;
const MARGIN: usize = 2048;

#[derive(Clone, Default)]
pub struct Window {
    /// Lines, each ended by a newline.
    pub text: Vec<u8>,
    /// Where each line starts in `text`, and its number in the log.
    lines: Vec<(usize, u64)>,
    /// Messages that start before this have been found.
    searched: usize,
}

impl Window {
    pub fn push(&mut self, number: u64, line: &[u8], log: &mut Log) {
        self.lines.push((self.text.len(), number));
        self.text.extend_from_slice(line);
        self.text.push(b'\n');
        if self.text.len() >= BATCH {
            self.search(self.text.len() - MARGIN, log);
            self.forget(self.searched.saturating_sub(MARGIN));
        }
    }

    pub fn search_to_end(&mut self, log: &mut Log) {
        if self.searched < self.text.len() {
            self.search(self.text.len(), log);
        }
    }

    fn forget(&mut self, length: usize) {
        self.text.drain(..length);
        self.lines.drain(..self.line_index(length));
        self.lines.iter_mut().for_each(|(start, _)| *start = start.saturating_sub(length));
        self.searched -= length;
    }

    /// The number of the line that `at` is in, and how far into it.
    pub fn position(&self, at: usize) -> (u64, usize) {
        let (start, number) = self.lines[self.line_index(at)];
        (number, at - start)
    }

    fn line_index(&self, at: usize) -> usize {
        self.lines.partition_point(|&(start, _)| start <= at) - 1
    }

    pub fn line_around(&self, at: usize) -> Range<usize> {
        let index = self.line_index(at);
        self.lines[index].0..self.lines.get(index + 1).map_or(self.text.len(), |next| next.0) - 1
    }

    fn search(&mut self, until: usize, log: &mut Log) {
        let dense = condense(&self.text);
        let mut from = self.text[..self.searched].iter().filter(|&&byte| DENSE[usize::from(byte)] != 0).count();
        let mut searched = until;
        let mut origins = Vec::new();
        while let Some(found) = INDEX.finder.find_at(&dense, from) {
            if origins.is_empty() {
                origins.extend((0..self.text.len()).filter(|&at| DENSE[usize::from(self.text[at])] != 0));
            }
            if origins[found.start()] >= until {
                break;
            }
            from = Text { window: self, dense: &dense, origins: &origins }.recognise(found.start(), log);
            searched = searched.max(origins[from - 1] + 1);
        }
        self.searched = searched;
    }
}

/// What each byte becomes in the text that patterns see, or 0 to leave it out.
static DENSE: [u8; 256] = {
    let mut table = [0; 256];
    let mut byte = b'!';
    while byte <= b'~' {
        if !matches!(byte, b'"' | b'\'' | b'`' | b'*' | b'|') {
            table[byte as usize] = byte.to_ascii_lowercase();
        }
        byte += 1;
    }
    table
};

fn condense(text: &[u8]) -> Vec<u8> {
    let mut dense = vec![0; text.len()];
    let mut length = 0;
    for &byte in text {
        let kept = DENSE[usize::from(byte)];
        dense[length] = kept;
        length += usize::from(kept != 0);
    }
    dense.truncate(length);
    dense
}
