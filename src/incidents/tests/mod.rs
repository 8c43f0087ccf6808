mod detection;
mod storage;
