# Any Debian 12 base will do that has Python with pip and its header files.
ARG BASE=python:3.11-slim-bookworm
FROM ${BASE}

# Java is for METEOR and the exact caption tokenizer. Triton needs a C compiler when it first starts a kernel.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends default-jre-headless gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE /src/
COPY fedaim /src/fedaim
# The overlap check's library has no wheel for arm64.
RUN if [ "$(uname -m)" = x86_64 ]; then extra='[overlap]'; fi \
    && pip install --no-cache-dir "/src$extra" && rm -rf /src

# A new volume takes the mode of its mount point. These are open so that any user id can be chosen.
RUN useradd --uid 1000 --no-create-home fedaim \
    && install --directory --mode 1777 /cache /out /demo /demo/site-a /demo/site-b /demo/site-c \
        /kits /kits/server /kits/sites /kits/sites/site-a /kits/sites/site-b /kits/sites/site-c

ENV HOME=/cache USER=fedaim FEDAIM_CACHE=/cache/fedaim NUMBA_CACHE_DIR=/cache/numba
USER 1000
WORKDIR /out
CMD ["fedaim", "--help"]
