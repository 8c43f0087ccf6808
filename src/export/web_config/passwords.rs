//! Checks HTTP basic authentication against bcrypt hashes.
//!
//! A hash takes tens of milliseconds by design, and any client can make the agent compute one. Three things limit
//! the harm. A correct password is hashed once and then cached. All wrong passwords together get a tenth of one
//! core. Addresses take turns, so guesses from one address delay a first login from another by only one hash.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::header::HeaderValue;
use nix::time::{ClockId, clock_gettime};
use ring::hmac;
use tokio::sync::Semaphore;
use tokio::time::Instant;

/// The maximum bcrypt cost, as in htpasswd. Each step doubles the time of a hash, and uncached logins wait in turn.
const MAX_COST: u32 = 17;

/// After a wrong password, hashing pauses for this multiple of the hash's CPU time, so it uses a tenth of a core.
const PAUSE_FACTOR: u32 = 9;

/// The minimum time to refuse a login, so that the timing does not show whether the user exists.
const REFUSAL_DELAY: Duration = Duration::from_secs(1);

/// Each user's bcrypt hash, or `None` for a user who cannot log in.
#[derive(Default)]
pub struct Users(BTreeMap<String, Option<String>>);

impl Users {
    pub(super) fn new(hashes: BTreeMap<String, String>, warn: &mut dyn FnMut(String)) -> Result<Self, String> {
        let mut users = BTreeMap::new();
        for (user, hash) in hashes {
            let hash = hash.trim();
            let cost = hash.parse::<bcrypt::HashParts>().map(|parts| parts.get_cost());
            // In `{ada:secret}` the secret is a part of the name, so messages end the name at the colon.
            let usable_hash = match (user.split_once(':'), cost) {
                (None, Ok(4..=MAX_COST)) => Some(hash.to_owned()),
                (None, Ok(cost @ 4..)) => {
                    warn(format!("{user} cannot log in: the hash has the cost {cost}, and the maximum is {MAX_COST}"));
                    None
                }
                (Some((start, _)), Ok(_)) => {
                    warn(format!("the user whose name begins with {start} cannot log in: the name has a colon"));
                    None
                }
                (Some((start, _)), Err(_)) => return Err(format!("{start}: put a space after the colon")),
                (None, _) => {
                    return Err(format!(
                        "{user} needs a bcrypt hash, such as `htpasswd -nBC 10 \"\" | tr -d :` prints"
                    ));
                }
            };
            users.insert(user, usable_hash);
        }
        Ok(Self(users))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Checks passwords. Its cache survives reloads, so a new certificate does not slow the next login.
pub struct PasswordChecker {
    /// A random key, so that the cache is useless outside this process.
    key: hmac::Key,
    cache: Mutex<BTreeMap<String, hmac::Tag>>,
    /// Held while hashing and during the pause. Waiters are served in order.
    hasher: Arc<Semaphore>,
}

struct Login {
    user: String,
    hash: String,
    password: Vec<u8>,
}

impl Login {
    fn parse(header: &HeaderValue, users: &Users) -> Option<Self> {
        let (scheme, encoded) = header.to_str().ok()?.split_once(' ')?;
        let decoded = STANDARD.decode(encoded.trim()).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
        let colon = memchr::memchr(b':', &decoded)?;
        let (user, hash) = users.0.get_key_value(str::from_utf8(&decoded[..colon]).ok()?)?;
        Some(Self { user: user.clone(), hash: hash.clone()?, password: decoded[colon + 1..].to_vec() })
    }

    /// Includes the hash, so that changing a password invalidates the cache entry.
    fn fingerprint(&self) -> Vec<u8> {
        [self.hash.as_bytes(), &self.password].concat()
    }
}

impl PasswordChecker {
    pub fn new() -> Result<Arc<Self>, String> {
        let key = hmac::Key::generate(hmac::HMAC_SHA256, &ring::rand::SystemRandom::new());
        let key = key.map_err(|_| "cannot get random bytes from the kernel")?;
        Ok(Arc::new(Self { key, cache: Mutex::default(), hasher: Arc::new(Semaphore::new(1)) }))
    }

    /// Whether a request with this `Authorization` header is allowed. `turn` is a semaphore with one permit, shared
    /// by all connections from the client's address (for a local client, from its uid).
    pub async fn admit(self: &Arc<Self>, users: &Users, header: Option<&HeaderValue>, turn: &Semaphore) -> bool {
        let Some(header) = header.filter(|_| !users.is_empty()) else {
            return users.is_empty();
        };
        let start = Instant::now();
        let admitted = match Login::parse(header, users) {
            Some(login) => self.is_cached(&login) || self.check_in_turn(login, turn).await,
            None => false,
        };
        if !admitted {
            tokio::time::sleep_until(start + REFUSAL_DELAY).await;
        }
        admitted
    }

    async fn check_in_turn(self: &Arc<Self>, login: Login, turn: &Semaphore) -> bool {
        let _turn = turn.acquire().await;
        let hasher = self.hasher.clone().acquire_owned().await;
        let (answer, answered) = tokio::sync::oneshot::channel();
        let passwords = self.clone();
        // The thread owns the permit, so a client cannot shorten the pause by disconnecting.
        let check = move || {
            let _hasher = hasher;
            let is_correct = passwords.is_cached(&login) || passwords.verify(&login);
            let _ = answer.send(is_correct);
            if !is_correct {
                let spent = clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map_or(REFUSAL_DELAY, Duration::from);
                std::thread::sleep(spent * PAUSE_FACTOR);
            }
        };
        std::thread::Builder::new().name("bcrypt".into()).spawn(check).is_ok() && answered.await.unwrap_or(false)
    }

    fn is_cached(&self, login: &Login) -> bool {
        let cache = self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        cache.get(&login.user).is_some_and(|tag| hmac::verify(&self.key, &login.fingerprint(), tag.as_ref()).is_ok())
    }

    fn verify(&self, login: &Login) -> bool {
        let is_correct = bcrypt::verify(&login.password, &login.hash).unwrap_or(false);
        if is_correct {
            let tag = hmac::sign(&self.key, &login.fingerprint());
            self.cache.lock().unwrap_or_else(PoisonError::into_inner).insert(login.user.clone(), tag);
        }
        is_correct
    }
}
