# From the repository's root: docker build -f docker/Dockerfile -t otx-opt .
FROM python:3.11-slim-bookworm AS build
RUN python -m venv /opt/otx-opt
ENV PATH=/opt/otx-opt/bin:$PATH
WORKDIR /source
COPY constraints.txt ./
# PyPI's torch brings several GB of CUDA libraries.
RUN pip install --no-cache-dir --no-deps --constraint constraints.txt \
    --index-url https://download.pytorch.org/whl/cpu torch torchvision
COPY pyproject.toml README.md LICENSE ./
COPY api api
COPY configs configs
COPY otx_opt otx_opt
COPY tasks tasks
RUN pip install --no-cache-dir --constraint constraints.txt ".[hf,onnx,smp]"

FROM python:3.11-slim-bookworm
RUN useradd --uid 10001 --create-home otx && install -d -o otx -g otx -m 0700 /data
COPY --from=build /opt/otx-opt /opt/otx-opt
ENV PATH=/opt/otx-opt/bin:$PATH \
    OTX_OPT_DATA_DIR=/data \
    HF_HOME=/data/cache/huggingface \
    TORCH_HOME=/data/cache/torch
USER 10001
WORKDIR /home/otx
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["otx-opt"]
CMD ["serve", "--host", "0.0.0.0"]
