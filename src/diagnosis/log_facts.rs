//! Turns the figures in a log into sentences of evidence.

use super::log::{Figure, Log};
use crate::model::Cause;
use crate::text;

pub fn describe(cause: Cause, log: &Log) -> Vec<String> {
    let size = |figure| log.figures.get(figure).map(text::bytes);
    let sentence = match cause {
        Cause::ShmFull => {
            let parts = [
                size(Figure::Needed).map(|size| format!("{size} needed")),
                size(Figure::ShmFree).map(|size| format!("{size} free")),
                size(Figure::ShmUsed).map(|size| format!("{size} in use")),
                size(Figure::ShmSize).map(|size| format!("a size of {size}")),
                log.hints.contains("listed_leftovers").then(|| "files that killed jobs leave behind".into()),
            ];
            let parts = Vec::from_iter(parts.into_iter().flatten());
            (!parts.is_empty()).then(|| format!("For /dev/shm, the log shows {}.", parts.join(", ")))
        }
        Cause::MemoryLimit | Cause::NodeMemory => {
            let limit = log.figures.memory_limit().map(text::bytes).filter(|_| cause == Cause::MemoryLimit);
            match (mostly_shared_memory(log).map(text::bytes), limit) {
                (Some(shared), Some(limit)) => {
                    Some(format!("{shared} of the limit of {limit} was shared memory (shmem)."))
                }
                (Some(shared), None) => {
                    Some(format!("Most of the victim's memory, {shared}, was shared memory (shmem)."))
                }
                (None, limit) => limit.map(|limit| format!("The log gives a memory limit of {limit}.")),
            }
        }
        Cause::ProcessLimit => log
            .figures
            .get(Figure::Tasks)
            .map(|tasks| format!("The user may have {} processes and threads (ulimit -u).", text::number(tasks))),
        _ => None,
    };
    Vec::from_iter(sentence)
}

/// The shared memory in the kernel's report of an OOM kill, if it was most of the memory.
pub fn mostly_shared_memory(log: &Log) -> Option<u64> {
    let half_of_limit = log.figures.memory_limit().map(|limit| limit / 2);
    let threshold = half_of_limit.or(log.figures.get(Figure::PrivateMemory))?;
    log.figures.get(Figure::SharedMemory).filter(|&shared| shared > threshold)
}
