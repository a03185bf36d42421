# From the source folder: docker build -f light/Dockerfile -t demur-light .
# It needs a key: docker run -e DEMUR_KEY -p 127.0.0.1:8000:8000 -v "$PWD/m.onnx:/model.onnx" demur-light
FROM python:3.12-slim
COPY LICENSE /source/
COPY light /source/light
COPY src /source/src
RUN pip install --no-cache-dir /source/light && rm -r /source && useradd --create-home demur
USER demur
EXPOSE 8000
ENTRYPOINT ["demur"]
CMD ["serve", "/model.onnx", "--host", "0.0.0.0"]
