//! Looks up user names on a separate thread, because a lookup can hang on a directory server.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use nix::unistd::User;

use crate::model::{HashMap, HashSet, Uid};

/// Half of the time between two readings of the limits, so that a slow lookup does not delay the next reading.
const LOOKUP_TIMEOUT: Duration = Duration::from_millis(500);
/// A failed lookup is retried after this long: the server may have been down, or the user added since.
const FAILURES_KEPT_FOR: Duration = Duration::from_secs(600);
/// Bounds the cache. One user with a range of subordinate ids can own files under all of them.
const MAX_USERS: usize = 4096;

pub struct Users {
    pub names: Arc<HashMap<Uid, Arc<str>>>,
    asked: HashSet<Uid>,
    forget_failures_at: Instant,
    unanswered: usize,
    requests: Sender<Uid>,
    answers: Receiver<(Uid, Option<String>)>,
}

impl Default for Users {
    fn default() -> Self {
        Self::with_lookup(|uid| {
            User::from_uid(uid.into()).ok().flatten().map(|user| user.name).or_else(|| from_host_passwd(uid))
        })
    }
}

impl Users {
    fn with_lookup(lookup: fn(Uid) -> Option<String>) -> Self {
        let (requests, asked) = mpsc::channel();
        let (answer, answers) = mpsc::channel();
        // If the thread cannot start, users are shown by uid.
        let _ = std::thread::Builder::new()
            .name("users".into())
            .spawn(move || asked.into_iter().try_for_each(|uid| answer.send((uid, lookup(uid)))));
        let forget_failures_at = Instant::now() + FAILURES_KEPT_FOR;
        Self { names: Arc::default(), asked: HashSet::default(), forget_failures_at, unanswered: 0, requests, answers }
    }

    /// Adds these users to `names`. An answer that misses the timeout is added by a later call.
    pub fn learn(&mut self, uids: impl IntoIterator<Item = Uid>) {
        let now = Instant::now();
        let deadline = if self.unanswered == 0 { now + LOOKUP_TIMEOUT } else { now };
        if self.unanswered == 0 && now > self.forget_failures_at {
            self.asked.retain(|uid| self.names.contains_key(uid));
            self.forget_failures_at = now + FAILURES_KEPT_FOR;
        }
        for uid in uids {
            if self.asked.len() < MAX_USERS && self.asked.insert(uid) && self.requests.send(uid).is_ok() {
                self.unanswered += 1;
            }
        }
        while self.unanswered > 0 {
            let Ok((uid, name)) = self.answers.recv_timeout(deadline.saturating_duration_since(Instant::now())) else {
                break;
            };
            self.unanswered -= 1;
            Arc::make_mut(&mut self.names).extend(name.map(|name| (uid, name.into())));
        }
    }

    pub fn name(&mut self, uid: Uid) -> Option<Arc<str>> {
        self.learn([uid]);
        self.names.get(&uid).cloned()
    }
}

/// An agent in a container has no user database, but may be able to read the host's.
fn from_host_passwd(uid: Uid) -> Option<String> {
    let passwd = std::fs::read_to_string("/proc/1/root/etc/passwd").ok()?;
    let uid = uid.to_string();
    passwd.lines().find(|line| line.split(':').nth(2) == Some(&uid))?.split(':').next().map(Into::into)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hung_lookup_loses_only_names() {
        let mut users = Users::with_lookup(|uid| {
            if uid == 2 {
                loop {
                    std::thread::park();
                }
            }
            Some("alice".into())
        });
        while users.name(1).is_none() {}
        assert_eq!([2, 3, 1].map(|uid| users.name(uid)), [None, None, Some("alice".into())]);
    }
}
