//! Searches one writer's lines for the first words of known messages, a batch at a time.

use super::Log;
use super::messages::INDEX;
use super::recognise::DenseText;
use super::window::Window;

/// Bytes gathered before a search. Large enough that the margins add little work.
const BATCH_BYTES: usize = 24 << 10;
/// Bytes kept on each side of the searched part, for the context that `recognise` reads.
const MARGIN_BYTES: usize = 2048;

#[derive(Clone, Default)]
pub struct Searcher {
    window: Window,
    /// The messages that start before this offset in the window have been found.
    searched: usize,
}

impl Searcher {
    pub fn push(&mut self, number: u64, line: &[u8], log: &mut Log) {
        self.window.push(number, line);
        if self.window.text.len() >= BATCH_BYTES {
            self.search(self.window.text.len() - MARGIN_BYTES, log);
            let done = self.searched.saturating_sub(MARGIN_BYTES);
            self.window.drop_front(done);
            self.searched -= done;
        }
    }

    pub fn search_to_end(&mut self, log: &mut Log) {
        if self.searched < self.window.text.len() {
            self.search(self.window.text.len(), log);
        }
    }

    fn search(&mut self, until: usize, log: &mut Log) {
        let window = &self.window;
        let dense = condense(&window.text);
        let mut from = window.text[..self.searched].iter().filter(|&&byte| DENSE[usize::from(byte)] != 0).count();
        let mut searched = until;
        let mut origins = Vec::new();
        while let Some(found) = INDEX.finder.find_at(&dense, from) {
            if origins.is_empty() {
                origins.extend((0..window.text.len()).filter(|&at| DENSE[usize::from(window.text[at])] != 0));
            }
            if origins[found.start()] >= until {
                break;
            }
            from = DenseText { window, dense: &dense, origins: &origins }.recognise(found.start(), log);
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
